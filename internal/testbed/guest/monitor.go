package guest

import (
	"encoding/json"
	"errors"
	"fmt"
	"net"
	"slices"
	"time"
)

// monitor speaks QMP, QEMU's control protocol.
type monitor struct {
	conn    net.Conn
	replies *json.Decoder
	deleted []string
}

type message struct {
	Return json.RawMessage
	Error  *struct{ Desc string }
	Event  string
	Data   struct{ Device string }
}

func dialMonitor(path string) (*monitor, error) {
	conn, err := net.Dial("unix", path)
	if err != nil {
		return nil, err
	}
	m := &monitor{conn: conn, replies: json.NewDecoder(conn)}
	_, err = m.call("qmp_capabilities", "{}")
	return m, err
}

func encode[T any](value T) string {
	data, _ := json.Marshal(value) // Plain structs always encode.
	return string(data)
}

func (m *monitor) next() (reply message, err error) {
	err = errors.Join(m.conn.SetDeadline(time.Now().Add(5*time.Minute)), m.replies.Decode(&reply))
	if reply.Event == "DEVICE_DELETED" {
		m.deleted = append(m.deleted, reply.Data.Device)
	}
	return reply, err
}

// call runs a command with arguments in JSON.
func (m *monitor) call(command, arguments string) (json.RawMessage, error) {
	err := m.conn.SetDeadline(time.Time{})
	if err == nil {
		_, err = fmt.Fprintf(m.conn, `{"execute":%q,"arguments":%s}`+"\n", command, arguments)
	}
	for err == nil {
		var reply message
		if reply, err = m.next(); reply.Error != nil {
			err = errors.New(reply.Error.Desc)
		} else if reply.Return != nil {
			return reply.Return, err
		}
	}
	return nil, fmt.Errorf("QEMU's %s: %w", command, err)
}

// human runs a command of the text monitor, which is silent when it succeeds.
func (m *monitor) human(command string) error {
	reply, err := m.call("human-monitor-command", fmt.Sprintf(`{"command-line":%q}`, command))
	if err == nil && string(reply) != `""` {
		err = fmt.Errorf("QEMU's %s: %s", command, reply)
	}
	return err
}

func (m *monitor) add(d device) error {
	_, err := m.call("device_add", encode(d))
	return err
}

// remove unplugs a device, and waits until it has gone.
func (m *monitor) remove(id string) error {
	m.deleted = nil
	_, err := m.call("device_del", fmt.Sprintf(`{"id":%q}`, id))
	for err == nil && !slices.Contains(m.deleted, id) {
		_, err = m.next()
	}
	return err
}
