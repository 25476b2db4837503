package containerd

import "os"

// EmptyLog frees the space that the log of dir's containerd takes, as far as it can.
func EmptyLog(dir string) {
	log := (&Daemon{Config: Config{Dir: dir}}).logPath()
	_, _ = os.Truncate(log, 0), os.Remove(log+".1") // Either may be missing.
}
