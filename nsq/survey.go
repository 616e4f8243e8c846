package nsq

import (
	"context"
	"errors"
	"fmt"
	"math"
	"slices"
	"sync"
	"time"

	"github.com/mq/mq/driver"
)

var errNoNodes = fmt.Errorf("%w: no nsqd has registered with nsqlookupd", driver.ErrUnavailable)

// answer is what one server made of a question.
type answer[S, V any] struct {
	server S
	value  V
	err    error
}

// survey asks all servers at once, and fails if none succeeds. After the first
// success the others have so much patience left; then they are cancelled.
func survey[S, V any](ctx context.Context, servers []S, patience time.Duration, ask func(context.Context, S) (V, error)) ([]answer[S, V], error) {
	if len(servers) == 0 {
		return nil, errNoNodes
	}
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	var deadline *time.Timer
	startClock := sync.OnceFunc(func() { deadline = time.AfterFunc(patience, cancel) })

	answers, errs := make([]answer[S, V], len(servers)), make([]error, len(servers))
	var asking sync.WaitGroup
	for i, server := range servers {
		asking.Go(func() {
			value, err := ask(ctx, server)
			answers[i], errs[i] = answer[S, V]{server, value, err}, err
			if err == nil {
				startClock()
			}
		})
	}
	asking.Wait()
	if !slices.Contains(errs, nil) {
		return nil, errors.Join(errs...)
	}
	deadline.Stop()
	return answers, nil
}

// census is a survey in which every server must succeed.
func census[S, V any](ctx context.Context, servers []S, ask func(context.Context, S) (V, error)) ([]V, error) {
	const forever = math.MaxInt64
	answers, err := survey(ctx, servers, forever, ask)
	values := make([]V, len(answers))
	for i, a := range answers {
		values[i], err = a.value, errors.Join(err, a.err)
	}
	return values, err
}
