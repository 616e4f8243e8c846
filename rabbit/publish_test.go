package rabbit

import (
	"errors"
	"fmt"
	"testing"

	"github.com/mq/mq/driver"
	"github.com/mq/mq/rabbit/internal/wire"
)

func TestOvertakenMessageIsNotResent(t *testing.T) {
	returned := fmt.Errorf("%w: %w", driver.ErrUnavailable, wire.ErrReturned)
	results := []struct {
		key       string
		got, want error
	}{
		{"overtaken", returned, driver.ErrRejected},
		{"last", nil, nil},
		{"", returned, driver.ErrUnavailable},
		{"overtaken", nil, nil},
		{"last", returned, driver.ErrUnavailable},
		{"", nil, nil},
	}
	s := batchPart{stopped: map[string]bool{}}
	for _, r := range results {
		s.messages = append(s.messages, routed{Outgoing: &driver.Outgoing{Message: driver.Message{Key: r.key}, Err: r.got}})
	}
	s.keepOrder(s.messages)
	for i, r := range results {
		if err := s.messages[i].Err; !errors.Is(err, r.want) {
			t.Errorf("message %d: got %v, want %v", i, err, r.want)
		}
	}
	if len(s.stopped) != 1 || !s.stopped["last"] {
		t.Errorf("the keys %v are stopped, want the one that will be resent", s.stopped)
	}
}
