// Package wire speaks nsqd's TCP protocol over one socket.
package wire

import (
	"bufio"
	"bytes"
	"encoding/binary"
	"errors"
	"fmt"
	"io"

	gonsq "github.com/nsqio/go-nsq"
)

const (
	frameHeader = 8 // size and type

	// trustedSize is the most that is allocated on a length field's word. It
	// covers nsqd's default limit; a longer frame grows as its bytes arrive.
	trustedSize = 1<<20 + 64
)

// ErrProtocol means that the server sent something that nsqd would not.
var ErrProtocol = errors.New("not nsqd's TCP protocol")

// Frame is a reply, an error or a message.
type Frame struct {
	// Type is one of go-nsq's FrameType constants.
	Type int32
	// Data lasts until the next frame is read, unless it is Owned.
	Data  []byte
	Owned bool
}

// Is reports whether f is the given reply.
func (f Frame) Is(reply string) bool {
	return f.Type == gonsq.FrameTypeResponse && string(f.Data) == reply
}

// IsHeartbeat reports whether f asks for a NOP.
func (f Frame) IsHeartbeat() bool { return f.Is("_heartbeat_") }

// Unexpected is the error for a frame that has no place where it came.
func (f Frame) Unexpected() error {
	return fmt.Errorf("%w: unrequested frame of type %d", ErrProtocol, f.Type)
}

// Reader splits a stream into frames.
type Reader struct {
	in *bufio.Reader
}

// NewReader returns a Reader that allocates nothing for frames within size.
func NewReader(r io.Reader, size int) Reader {
	return Reader{bufio.NewReaderSize(r, size)}
}

// Next waits for a frame.
func (r Reader) Next() (Frame, error) {
	header, err := r.in.Peek(frameHeader)
	if err != nil {
		return Frame{}, err
	}
	size, kind := int32(binary.BigEndian.Uint32(header)), int32(binary.BigEndian.Uint32(header[4:]))
	if size < 4 || kind < gonsq.FrameTypeResponse || kind > gonsq.FrameTypeMessage {
		return Frame{}, fmt.Errorf("%w: a frame starts with %q", ErrProtocol, header)
	}
	_, _ = r.in.Discard(frameHeader) // buffered, so it cannot fail
	length := int(size - 4)

	frame := Frame{Type: kind, Owned: length > r.in.Size()}
	switch {
	case !frame.Owned:
		frame.Data, err = r.in.Peek(length)
		_, _ = r.in.Discard(len(frame.Data))
	case kind != gonsq.FrameTypeMessage:
		err = fmt.Errorf("%w: a reply of %d bytes", ErrProtocol, length)
	case length <= trustedSize:
		frame.Data = make([]byte, length)
		_, err = io.ReadFull(r.in, frame.Data)
	default:
		var data bytes.Buffer
		_, err = io.CopyN(&data, r.in, int64(length))
		frame.Data = data.Bytes()
	}
	if err != nil {
		return Frame{}, err
	}
	return frame, nil
}

// Ready reports whether Next would return without waiting.
func (r Reader) Ready() bool {
	if r.in.Buffered() < frameHeader {
		return false
	}
	header, _ := r.in.Peek(4)
	return uint64(binary.BigEndian.Uint32(header))+4 <= uint64(r.in.Buffered())
}
