package testbroker

import (
	"encoding/binary"
	"encoding/json"
	"fmt"
	"io"
	"net"
	"os"
	"strconv"
	"time"
)

// RocketMQ's request codes.
const (
	createTopic        = 17
	updateBrokerConfig = 25
)

// CreateTopic creates a topic on this broker alone, or sets its number of queues
// here, as mqadmin updateTopic -b does. The broker must have no ACL.
func (b *RocketBroker) CreateTopic(name string, queues int) error {
	n := strconv.Itoa(queues)
	return b.administer(createTopic, "", map[string]string{
		"topic": name, "defaultTopic": "TBW102", "readQueueNums": n, "writeQueueNums": n,
		"perm": "6", "topicFilterType": "SINGLE_TAG", "order": "false",
	})
}

// SetWritable takes write permission from the broker, which is how an operator
// drains one, or gives it back. It outlasts a restart. The broker must have no ACL.
func (b *RocketBroker) SetWritable(writable bool) error {
	if writable {
		return b.administer(updateBrokerConfig, "brokerPermission=6", nil)
	}
	return b.administer(updateBrokerConfig, "brokerPermission=4", nil)
}

// stallFile is what the launchers in config/ look for.
const stallFile = "stall"

// StallAtCommit makes the broker fall behind as an overloaded one does. From the next
// commit of a transaction until CatchUp, it confirms messages, but enters none in its
// queues or its index. It does not work at [RocketOptions.FullSpeed].
func (b *RocketBroker) StallAtCommit() error { return os.WriteFile(b.path(stallFile), nil, 0o600) }

// CatchUp ends StallAtCommit.
func (b *RocketBroker) CatchUp() error { return os.Remove(b.path(stallFile)) }

// administer makes one request without the driver, which is what is being tested.
func (b *RocketBroker) administer(code int, body string, fields map[string]string) error {
	type header struct {
		Code      int               `json:"code"`
		Language  string            `json:"language"`
		Remark    string            `json:"remark,omitempty"`
		ExtFields map[string]string `json:"extFields,omitempty"`
	}
	request, err := json.Marshal(header{Code: code, Language: "GO", ExtFields: fields})
	if err != nil {
		return err
	}
	conn, err := net.DialTimeout("tcp", b.Addr, patience)
	if err != nil {
		return err
	}
	defer func() { _ = conn.Close() }()
	if err := conn.SetDeadline(time.Now().Add(patience)); err != nil {
		return err
	}
	frame := binary.BigEndian.AppendUint32(nil, uint32(4+len(request)+len(body)))
	frame = binary.BigEndian.AppendUint32(frame, uint32(len(request)))
	if _, err := conn.Write(append(append(frame, request...), body...)); err != nil {
		return err
	}
	var lengths struct{ Frame, Header uint32 }
	if err := binary.Read(conn, binary.BigEndian, &lengths); err != nil {
		return fmt.Errorf("broker %s did not answer request %d: %w", b.Name, code, err)
	}
	var reply header
	if err := json.NewDecoder(io.LimitReader(conn, int64(lengths.Header))).Decode(&reply); err != nil {
		return fmt.Errorf("broker %s's answer to request %d: %w", b.Name, code, err)
	}
	if reply.Code != 0 {
		return fmt.Errorf("broker %s refused request %d: %s (%d)", b.Name, code, reply.Remark, reply.Code)
	}
	return nil
}
