// Command tenant does in a container what no well-made FUSE program would.
//
//	hang DIR      mounts, reads every request, and answers none
//	deadlock DIR  is hang, and also waits for its own mount
//	many DIR N    makes N mounts below DIR, lazily unmounts half, and prints the first refusal
//	raw           sends standard input to the agent, and prints the reply
//	flood N       sends N empty requests, and prints the last reply
//	mount DIR     calls mount(2)
package main

import (
	"encoding/binary"
	"fmt"
	"io"
	"log"
	"net"
	"os"
	"os/exec"
	"path/filepath"
	"strconv"
	"strings"

	"golang.org/x/sys/unix"

	"berth.io/berth/internal/driver/fuse/wire"
)

func main() {
	log.SetFlags(0)
	switch args := os.Args[1:]; args[0] {
	case "hang":
		hang(must(mount(args[1])))
	case "deadlock":
		device := must(mount(args[1]))
		go func() { _, _ = os.Stat(args[1] + "/file") }()
		hang(device)
	case "many":
		many(args[1], must(strconv.Atoi(args[2])))
	case "raw":
		fmt.Println(send(os.Stdin))
	case "flood":
		reply := ""
		for i := must(strconv.Atoi(args[1])); i > 0 && !strings.Contains(reply, "limit"); i-- {
			reply = send(strings.NewReader(""))
		}
		fmt.Println(reply)
	case "mount":
		data := fmt.Sprintf("fd=%d,rootmode=40000,user_id=0,group_id=0", must(unix.Open("/dev/fuse", unix.O_RDWR, 0)))
		fmt.Println(unix.Mount("tenant", args[1], "fuse", 0, data))
	}
}

func must[T any](value T, err error) T {
	if err != nil {
		log.Fatal(err)
	}
	return value
}

// mount calls fusermount as go-fuse does, with options from $OPTIONS.
func mount(dir string) (device int, _ error) {
	pair := must(unix.Socketpair(unix.AF_UNIX, unix.SOCK_SEQPACKET|unix.SOCK_CLOEXEC, 0))
	defer unix.Close(pair[0])
	theirs := os.NewFile(uintptr(pair[1]), "comm")
	defer theirs.Close()
	cmd := exec.Command("fusermount3", dir, "-o", "subtype=tenant,allow_other,"+os.Getenv("OPTIONS"))
	cmd.Env, cmd.ExtraFiles, cmd.Stderr = []string{"_FUSE_COMMFD=3"}, []*os.File{theirs}, os.Stderr
	if err := cmd.Run(); err != nil {
		return -1, err
	}
	control := make([]byte, unix.CmsgSpace(4))
	if _, _, _, _, err := unix.Recvmsg(pair[0], make([]byte, 1), control, unix.MSG_CMSG_CLOEXEC); err != nil {
		return -1, err
	}
	return must(unix.ParseUnixRights(&must(unix.ParseSocketControlMessage(control))[0]))[0], nil
}

// hang answers only INIT. No signal ends the wait for a request that has been read.
func hang(device int) {
	request := make([]byte, 1<<20)
	must(unix.Read(device, request))
	const headerLength, initLength, major, minor = 16, 64, 7, 31
	reply := make([]byte, headerLength+initLength)
	binary.NativeEndian.PutUint32(reply, uint32(len(reply)))
	copy(reply[8:16], request[8:16])
	binary.NativeEndian.PutUint32(reply[headerLength:], major)
	binary.NativeEndian.PutUint32(reply[headerLength+4:], minor)
	must(unix.Write(device, reply))
	fmt.Println("mounted")
	for {
		must(unix.Read(device, request))
		fmt.Println("ignored a request")
	}
}

func many(parent string, count int) {
	for i := range count {
		dir := filepath.Join(parent, strconv.Itoa(i))
		if err := os.MkdirAll(dir, 0o700); err != nil {
			log.Fatal(err)
		}
		if _, err := mount(dir); err != nil {
			fmt.Println("refused after", i)
			return
		}
		if i%2 == 0 {
			must(unix.Open(dir, unix.O_PATH|unix.O_CLOEXEC, 0))
			must(exec.Command("fusermount3", "-uz", dir).Output())
		}
	}
}

func send(request io.Reader) string {
	conn := must(net.DialUnix("unix", nil, &net.UnixAddr{Name: filepath.Join(wire.ContainerDir, wire.SocketName)}))
	defer conn.Close()
	// The agent may refuse before it has read.
	_, _ = io.Copy(conn, request)
	_ = conn.CloseWrite()
	reply, _ := io.ReadAll(conn)
	return string(reply)
}
