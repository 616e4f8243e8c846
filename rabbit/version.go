package rabbit

import (
	"fmt"
	"regexp"
	"slices"
	"strconv"
	"strings"

	"github.com/mq/mq/driver"
)

// release is a version of RabbitMQ: major, minor and patch.
type release [3]int

var releasePattern = regexp.MustCompile(`(\d+)\.(\d+)\.(\d+)`)

// parseRelease refuses a server that would take our declarations and then lose messages.
func parseRelease(product, version string) (r release, err error) {
	if !strings.Contains(product, "RabbitMQ") {
		return r, fmt.Errorf("%w: the server is %q, and delays and order need RabbitMQ's quorum queues; use RabbitMQ 3.10 or later",
			driver.ErrUnsupported, product)
	}
	if numbers := releasePattern.FindStringSubmatch(version); numbers != nil {
		for i := range r {
			r[i], _ = strconv.Atoi(numbers[i+1])
		}
	}
	if !r.atLeast(3, 10) {
		return r, fmt.Errorf("%w: RabbitMQ %q cannot pass on a delayed message safely; use 3.10 or later", driver.ErrUnsupported, version)
	}
	return r, nil
}

func (r release) atLeast(major, minor int) bool {
	return slices.Compare(r[:], []int{major, minor, 0}) >= 0
}

// defaultMaxSize is max_message_size as the release comes.
func (r release) defaultMaxSize() int {
	if r.atLeast(4, 0) {
		return 16 << 20
	}
	return 128 << 20
}

// timeoutByQueue reports whether a queue's argument overrides consumer_timeout.
func (r release) timeoutByQueue() bool { return r.atLeast(3, 12) && !r.timeoutByConsumer() }

// timeoutByConsumer reports whether a consumer's argument does. Only quorum queues
// then have a timeout, and others refuse the argument.
func (r release) timeoutByConsumer() bool { return r.atLeast(4, 3) }

// awaitsLostNodes reports whether a quorum queue leaves a consumer its messages
// for a while after losing touch with its node.
func (r release) awaitsLostNodes() bool { return r.atLeast(4, 3) }

// resumesConsumers reports whether a quorum queue's consumer can be started again under its name.
func (r release) resumesConsumers() bool { return slices.Compare(r[:], []int{3, 11, 1}) >= 0 }

// lookingNeedsConfigure reports whether a passive declare needs that permission.
// Later releases take any, and earlier ones none.
func (r release) lookingNeedsConfigure() bool { return r == release{4, 2, 6} || r == release{4, 3, 0} }
