// Package uevent hears the kernel announce that devices came, went or changed.
// It never sends, and never believes a message from a process, udev included.
//
// An event is a hint to look at sysfs again: it comes before udev's links, may
// be lost, and does not reach a network namespace that a user namespace owns.
package uevent

import (
	"errors"
	"fmt"
	"strings"
)

// Action is what happened to a device.
type Action string

// The common actions. The kernel has others, such as bind and move.
const (
	Add    Action = "add"
	Remove Action = "remove"
	Change Action = "change"
	// Overflow is not the kernel's: it says that events were lost, so anything
	// may have changed. The event has no other field set.
	Overflow Action = "overflow"
)

// Event is one announcement.
type Event struct {
	Action Action
	// DevPath is the device's directory under the sysfs root: /devices/….
	DevPath string
	// Subsystem is "block", "usb", "tty" and so on.
	Subsystem string
	// DevName is the node's path relative to /dev, if the device has one.
	DevName string
}

// Parse decodes a kernel message: "action@devpath", then KEY=value fields,
// each ended by a zero byte.
func Parse(message []byte) (Event, error) {
	header, fields, _ := strings.Cut(string(message), "\x00")
	var e Event
	for field := range strings.SplitSeq(fields, "\x00") {
		switch key, value, _ := strings.Cut(field, "="); key {
		case "ACTION":
			e.Action = Action(value)
		case "DEVPATH":
			e.DevPath = value
		case "SUBSYSTEM":
			e.Subsystem = value
		case "DEVNAME":
			e.DevName = value
		}
	}
	if e.Action == "" || !strings.HasPrefix(e.DevPath, "/") {
		return Event{}, errors.New("uevent lacks ACTION or DEVPATH")
	}
	if header != string(e.Action)+"@"+e.DevPath {
		return Event{}, fmt.Errorf("uevent header %q disagrees with its fields", header)
	}
	return e, nil
}
