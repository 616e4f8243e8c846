// Package overview counts the groups of many topics at once, for the command and for metrics.
package overview

import (
	"context"
	"errors"
	"slices"
	"strings"

	"golang.org/x/sync/errgroup"

	"github.com/mq/mq"
)

// concurrency hides the round trips without crowding a broker that is in trouble.
const concurrency = 8

// Entry is the answer for a topic, or for one group of it.
type Entry struct {
	Topic string
	// Group is empty if all were asked for.
	Group string
	Stats []mq.GroupStats
	Err   error
}

// Count answers for each name, which is TOPIC or TOPIC/GROUP, or with none for each
// topic. If the topics cannot be listed, the only entry has that error and no topic.
func Count(ctx context.Context, client *mq.Client, names []string) []Entry {
	listed := len(names) == 0
	if listed {
		var err error
		if names, err = client.Topics(ctx); err != nil {
			return []Entry{{Err: err}}
		}
	}
	entries := make([]Entry, len(names))
	var counting errgroup.Group
	counting.SetLimit(concurrency)
	for i, name := range names {
		counting.Go(func() error {
			parts := strings.SplitN(name, "/", 2)
			stats, err := client.Stats(ctx, parts[0], parts[1:]...)
			entries[i] = Entry{parts[0], strings.Join(parts[1:], ""), stats, err}
			return nil
		})
	}
	_ = counting.Wait() // each entry has its own error
	deletedSince := func(e Entry) bool { return listed && errors.Is(e.Err, mq.ErrNotFound) }
	return slices.DeleteFunc(entries, deletedSince)
}
