package nsq_test

import (
	"context"
	"encoding/json"
	"errors"
	"net/http"
	"strings"
	"sync/atomic"
	"testing"

	"github.com/mq/mq"
	"github.com/mq/mq/internal/testbroker"
)

// nsqd prefers its memory to its disk, so what a scan sends to the back of a queue
// comes again before most of what it has yet to see.
func TestSlowScansGetThroughDeadLettersOnDisk(t *testing.T) {
	testbroker.Slow(t)
	const letters = 60_000
	n := testbroker.StartNSQD(t)
	var wire tap
	client := open(t, n.URL+"?nsqd_http="+n.HTTPAddr, wire.logger())
	var rejected atomic.Int64
	sub, err := client.Subscribe(t.Context(), "t", "g", mq.HandlerFunc(func(context.Context, *mq.Delivery) error {
		rejected.Add(1)
		return mq.Permanent(errors.New("no luck"))
	}))
	must(t, err)
	publish(t, client, "t", numbered("m", letters)...)
	eventually(t, "all are rejected", func() bool { return rejected.Load() >= letters })
	must(t, sub.Shutdown(t.Context()))

	listed := map[string]int{}
	for d, err := range client.DeadLetters(t.Context(), "t", "g") {
		must(t, err)
		listed[string(d.Body)]++
	}
	discarded, err := client.Discard(t.Context(), "t", "g", mq.RedriveIf(func(d *mq.Delivery) bool { return strings.HasSuffix(string(d.Body), "7") }))
	must(t, err)
	stats, err := client.Stats(t.Context(), "t", "g")
	must(t, err)
	if len(listed) != letters || discarded != letters/10 || stats[0].DeadLetters != letters-letters/10 {
		t.Errorf("of %d, %d were listed and %d discarded, which left %d", letters, len(listed), discarded, stats[0].DeadLetters)
	}
	if copies := publishedTo(t, n); copies > 12*letters {
		t.Errorf("two scans of %d dead letters took %d copies", letters, copies)
	}
}

// publishedTo counts all that a node has taken, on every topic.
func publishedTo(t *testing.T, n *testbroker.NSQD) (total int) {
	request, err := http.NewRequestWithContext(t.Context(), http.MethodGet, "http://"+n.HTTPAddr+"/stats?format=json", nil)
	must(t, err)
	response, err := http.DefaultClient.Do(request)
	must(t, err)
	var stats struct {
		Topics []struct {
			Count int `json:"message_count"`
		}
	}
	must(t, errors.Join(json.NewDecoder(response.Body).Decode(&stats), response.Body.Close()))
	for _, topic := range stats.Topics {
		total += topic.Count
	}
	return total
}
