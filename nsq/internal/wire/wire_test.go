package wire

import (
	"bytes"
	"encoding/binary"
	"errors"
	"io"
	"math/rand/v2"
	"runtime"
	"slices"
	"testing"
	"testing/iotest"
	"time"

	gonsq "github.com/nsqio/go-nsq"
)

func appendFrame(b []byte, kind int32, data []byte) []byte {
	b = binary.BigEndian.AppendUint32(b, uint32(len(data)+4))
	return append(binary.BigEndian.AppendUint32(b, uint32(kind)), data...)
}

func TestCommandsAreGoNSQsByteForByte(t *testing.T) {
	r := rand.New(rand.NewPCG(3, 4))
	var request Request
	for range 200 {
		request.Reset()
		var want []byte
		var ends []int
		for range 1 + r.IntN(4) {
			bodies := make([][]byte, 1+r.IntN(3))
			for i := range bodies {
				bodies[i] = bytes.Repeat([]byte{byte(r.Uint32())}, 2+r.IntN(2*uncopiedBody))
			}
			first, delay := bodies[0], time.Duration(1+r.IntN(1e6))*time.Millisecond
			switch r.IntN(3) {
			case 0:
				request.Publish("a", 0, first[:1], first[1:])
				want = Append(want, gonsq.Publish("a", first))
			case 1:
				request.Publish("b", delay, nil, first)
				want = Append(want, gonsq.DeferredPublish("b", delay, first))
			default:
				request.Begin("c", len(bodies))
				for _, body := range bodies {
					request.Add(body[:2], body[2:])
				}
				request.End()
				mpub, err := gonsq.MultiPublish("c", bodies)
				if err != nil {
					t.Fatal(err)
				}
				want = Append(want, mpub)
			}
			ends = append(ends, len(want))
		}
		var got bytes.Buffer
		if n, err := request.writeTo(&got); err != nil || n != len(want) || !bytes.Equal(got.Bytes(), want) || !slices.Equal(request.ends, ends) {
			t.Fatalf("wrote %d bytes ending at %v, %v; want %d ending at %v", n, request.ends, err, len(want), ends)
		}
	}

	id := gonsq.MessageID([]byte("0123456789abcdef"))
	if got, want := AppendFinish(nil, &id), Append(nil, gonsq.Finish(id)); !bytes.Equal(got, want) {
		t.Errorf("FIN is %q, want %q", got, want)
	}
}

func TestFramesSurviveAnySplitOfTheStream(t *testing.T) {
	r := rand.New(rand.NewPCG(5, 6))
	sizes := []int{0, 1, 55, 56, 57, 63, 64, 65, trustedSize, trustedSize + 1}
	for range 300 {
		sizes = append(sizes, r.IntN(200))
	}
	var stream []byte
	for i, size := range sizes {
		stream = appendFrame(stream, gonsq.FrameTypeMessage, bytes.Repeat([]byte{byte(i)}, size))
	}
	for _, split := range []func(io.Reader) io.Reader{iotest.HalfReader, iotest.OneByteReader, iotest.DataErrReader} {
		frames := NewReader(split(bytes.NewReader(stream)), 64)
		for i, size := range sizes {
			if frame, err := frames.Next(); err != nil || !bytes.Equal(frame.Data, bytes.Repeat([]byte{byte(i)}, size)) {
				t.Fatalf("frame %d has %d bytes, %v; want %d", i, len(frame.Data), err, size)
			}
		}
		if _, err := frames.Next(); !errors.Is(err, io.EOF) {
			t.Errorf("at the end: %v", err)
		}
	}
}

func TestALengthAloneAllocatesLittle(t *testing.T) {
	for _, kind := range []int32{gonsq.FrameTypeResponse, gonsq.FrameTypeError, gonsq.FrameTypeMessage} {
		lie := binary.BigEndian.AppendUint32([]byte{0x7f, 0xff, 0xff, 0xff}, uint32(kind))
		var before, after runtime.MemStats
		runtime.ReadMemStats(&before)
		_, err := NewReader(bytes.NewReader(append(lie, "a little"...)), 4096).Next()
		runtime.ReadMemStats(&after)
		if used := after.TotalAlloc - before.TotalAlloc; err == nil || used > 1<<20 {
			t.Errorf("type %d: allocated %d bytes, error %v", kind, used, err)
		}
	}
}

func FuzzFrames(f *testing.F) {
	f.Add(appendFrame(appendFrame(nil, gonsq.FrameTypeResponse, []byte("OK")), gonsq.FrameTypeMessage, make([]byte, 100)))
	f.Add(appendFrame(nil, gonsq.FrameTypeError, []byte("E_INVALID DPUB timeout 9 out of range 0-5")))
	f.Add([]byte("HTTP/1.1 400 Bad Request\r\n"))
	f.Add([]byte("\x7f\xff\xff\xff\x00\x00\x00\x02"))
	f.Fuzz(func(t *testing.T, stream []byte) {
		frames := NewReader(bytes.NewReader(stream), 64)
		var again []byte
		for {
			ready := frames.Ready()
			frame, err := frames.Next()
			if ready && err != nil && !errors.Is(err, ErrProtocol) {
				t.Fatalf("Ready, and then %v", err)
			}
			if err != nil {
				break
			}
			if Refusal(frame.Data).Verdict() == nil {
				t.Fatalf("%q counts as a success", frame.Data)
			}
			again = appendFrame(again, frame.Type, frame.Data)
		}
		if !bytes.HasPrefix(stream, again) {
			t.Fatalf("read %x from %x", again, stream)
		}
	})
}
