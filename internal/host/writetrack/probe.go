package writetrack

import (
	"errors"
	"os"
	"sync/atomic"
	"unsafe"

	"github.com/cilium/ebpf"
	"golang.org/x/sys/unix"

	"berth.io/berth/internal/host/blockdev"
)

// probe is the program on one tracepoint.
type probe struct {
	// memory is shared with the program: its count of sectors, and then the tree's cells.
	memory []byte
	event  *os.File
}

func (p *probe) attach(name string, device blockdev.Number, t tree) error {
	point, err := findTracepoint(name)
	if err != nil {
		return err
	}
	length := countBytes + t.cells()
	shared, err := ebpf.NewMap(&ebpf.MapSpec{Name: programName, Type: ebpf.Array, KeySize: 4, ValueSize: uint32(length), MaxEntries: 1, Flags: unix.BPF_F_MMAPABLE})
	if err != nil {
		return err
	}
	defer shared.Close()
	if p.memory, err = unix.Mmap(shared.FD(), 0, length, unix.PROT_READ|unix.PROT_WRITE, unix.MAP_SHARED); err != nil {
		return os.NewSyscallError("mmap", err)
	}
	program, err := ebpf.NewProgram(&ebpf.ProgramSpec{Name: programName, Type: ebpf.TracePoint, License: "Apache-2.0", Instructions: assemble(point, device, t, shared.FD())})
	if err != nil {
		return err
	}
	defer program.Close()
	p.event, err = point.attach(program.FD())
	return err
}

func (p *probe) count() *atomic.Uint64 { return (*atomic.Uint64)(unsafe.Pointer(&p.memory[0])) }

// seen returns the sectors that the program has counted.
func (p *probe) seen() uint64 { return p.count().Load() }

// marks returns the cells, eight to a word.
func (p *probe) marks() []atomic.Uint64 {
	return unsafe.Slice((*atomic.Uint64)(unsafe.Pointer(&p.memory[countBytes])), (len(p.memory)-countBytes)/8)
}

// take clears each word that has marks, and then reports it.
func (p *probe) take(visit func(index int, word uint64)) {
	marks := p.marks()
	for i := range marks {
		if marks[i].Load() != 0 {
			visit(i, marks[i].Swap(0))
		}
	}
}

func (p *probe) close() (err error) {
	if p.event != nil {
		err = p.event.Close()
	}
	if p.memory != nil {
		err = errors.Join(err, unix.Munmap(p.memory))
	}
	*p = probe{}
	return err
}
