package nsq_test

import (
	"bufio"
	"encoding/binary"
	"io"
	"net"
	"strings"
	"sync"
	"testing"

	gonsq "github.com/nsqio/go-nsq"
)

// standIn is one connection to a server that does what a real nsqd seldom will.
type standIn struct {
	net.Conn
	in *bufio.Reader
}

// startStandIn returns the address of a server that answers IDENTIFY, and leaves
// each later command to serve. It hangs up when serve returns false.
func startStandIn(t *testing.T, serve func(s standIn, command string) bool) string {
	listener, err := net.Listen("tcp", "127.0.0.1:0")
	must(t, err)
	var serving sync.WaitGroup
	t.Cleanup(func() {
		_ = listener.Close()
		serving.Wait()
	})
	serving.Go(func() {
		for {
			conn, err := listener.Accept()
			if err != nil {
				return
			}
			serving.Go(func() { standIn{conn, bufio.NewReader(conn)}.run(serve) })
		}
	})
	return listener.Addr().String()
}

func (s standIn) run(serve func(standIn, string) bool) {
	defer func() {
		// Closing with input unread would reset the connection, and could lose the last reply.
		_ = s.Conn.(*net.TCPConn).CloseWrite()
		_, _ = io.Copy(io.Discard, s.in)
		_ = s.Close()
	}()
	_, _ = s.in.Discard(len(gonsq.MagicV2))
	for {
		line, err := s.in.ReadString('\n')
		if err != nil {
			return
		}
		command := strings.TrimSpace(line)
		if strings.Contains(command, "PUB ") || command == "IDENTIFY" {
			var size uint32
			if binary.Read(s.in, binary.BigEndian, &size) != nil {
				return
			}
			if size > 1<<30 {
				s.refuse("E_BAD_MESSAGE PUB message too big 2147483647 > 1048576")
				return
			}
			_, _ = s.in.Discard(int(size))
		}
		if command == "IDENTIFY" {
			s.reply(`{"version": "1.3.0", "max_rdy_count": 2500, "msg_timeout": 60000, "max_msg_timeout": 900000}`)
		} else if !serve(s, command) {
			return
		}
	}
}

func (s standIn) reply(text string)  { s.frame(gonsq.FrameTypeResponse, text) }
func (s standIn) refuse(text string) { s.frame(gonsq.FrameTypeError, text) }

func (s standIn) deliver(id, body string) {
	s.frame(gonsq.FrameTypeMessage, "\x17\x00\x00\x00\x00\x00\x00\x00\x00\x01"+id+body)
}

func (s standIn) frame(kind int32, data string) {
	header := binary.BigEndian.AppendUint32(binary.BigEndian.AppendUint32(nil, uint32(len(data)+4)), uint32(kind))
	_, _ = s.Write(append(header, data...)) // the client may have hung up
}
