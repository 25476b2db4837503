// Package resident keeps a daemon's resident set to what it uses. It frees only
// garbage, and what can be read again from the program's file.
package resident

import (
	"fmt"
	"os"
	"runtime/debug"
	"strings"

	"golang.org/x/sys/unix"
)

// Shed returns the garbage of initialisation, and unmaps the pages of the program's
// file that have been touched so far. Every linked package runs its initialisation, so
// most belong to roles that this process does not have. Those that it needs come back
// from the page cache. A failure costs only memory.
func Shed() {
	debug.FreeOSMemory()
	program, _ := os.Executable()
	smaps, _ := os.ReadFile("/proc/self/smaps")
	for _, m := range pristine(string(smaps), program) {
		_, _, _ = unix.Syscall(unix.SYS_MADVISE, m.start, m.end-m.start, unix.MADV_DONTNEED)
	}
}

type mapping struct{ start, end uintptr }

// pristine returns the read-only mappings of a file in which no page has been
// changed, as a loader's relocations or a debugger's breakpoints would.
func pristine(smaps, file string) (found []mapping) {
	var current mapping
	changed := false
	for line := range strings.Lines(smaps) {
		var m mapping
		var access string
		fields := strings.Fields(line)
		switch n, _ := fmt.Sscanf(line, "%x-%x %s", &m.start, &m.end, &access); {
		case n == 3:
			current, changed = m, strings.Contains(access, "w") || file == "" || !strings.HasSuffix(line, " "+file+"\n")
		case len(fields) < 2:
		case fields[0] == "Anonymous:", fields[0] == "Swap:":
			changed = changed || fields[1] != "0"
		case fields[0] == "VmFlags:" && !changed:
			found = append(found, current)
		}
	}
	return found
}
