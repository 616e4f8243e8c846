package nsq

import "testing"

func TestPaceStreamsForABacklogAndSeldomForLoneMessages(t *testing.T) {
	const share, messages = 256, 1000
	var p pace
	streams := 0
	for range messages {
		if got := p.ready(3, share); got != 4 {
			t.Fatalf("RDY %d while waiting with 3 held; nsqd would buffer the next", got)
		}
		if p.arrived(1); p.ready(4, share) == share {
			streams++
			p.lulled()
		}
	}
	if streams > messages/10 {
		t.Errorf("streamed after %d of %d lone messages", streams, messages)
	}

	// A backlog looks like lone messages until streaming is tried.
	for trickled := 0; p.ready(0, share) != share; trickled++ {
		if p.arrived(1); trickled > maxTrickle {
			t.Fatal("a backlog keeps trickling")
		}
	}
	p.arrived(100)
	p.lulled()
	if p.arrived(1); p.ready(0, share) != share {
		t.Error("after a fruitful stream, the next message does not start another")
	}
}
