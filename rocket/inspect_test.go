package rocket

import (
	"testing"

	"github.com/mq/mq"
	"github.com/mq/mq/internal/testbroker"
)

func TestUnknownNamesAreNotFound(t *testing.T) {
	t.Parallel()
	c, topic := open(t, testbroker.URL(t, testbroker.Rocket)), unique("known")
	must(t, c.EnsureGroup(t.Context(), topic, "billing"))
	for range 2 { // the first round must have created nothing
		_, err := c.Stats(t.Context(), topic, "biling")
		wantError(t, err, mq.ErrNotFound, `did you mean "billing"`)
		_, err = c.Peek(t.Context(), topic, "biling", 1)
		wantError(t, err, mq.ErrNotFound, "has no group")
		_, err = c.Redrive(t.Context(), topic, "biling")
		wantError(t, err, mq.ErrNotFound, "has no group")
		_, err = c.Stats(t.Context(), topic+"x")
		wantError(t, err, mq.ErrNotFound, "no topic")
		_, err = c.Peek(t.Context(), topic+"x", "billing", 1)
		wantError(t, err, mq.ErrNotFound, "no topic")
	}
}
