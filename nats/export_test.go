package nats

import (
	"time"

	"github.com/mq/mq/driver"
)

func init() { trimEvery = 200 * time.Millisecond }

// CountRoutes says how many destinations a connection remembers.
func CountRoutes(of driver.Conn) (n int) {
	if c, ok := of.(*conn); ok {
		for range c.routes.Range {
			n++
		}
	}
	return n
}
