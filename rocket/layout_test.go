package rocket

import (
	"fmt"
	"slices"
	"testing"
)

func TestLayoutsAsOperatorsTypeThem(t *testing.T) {
	for text, want := range map[string]string{
		"b0:8;b1:4": "b0:8;b1:4", "b1: 4,\n b0 :8;": "b0:8;b1:4",
		"": "", "b0": "", "8": "", "b0:0": "", "b0:-1": "", "b0:8;b0:8": "", "b0:8;b1": "", "b0:999999999": "",
	} {
		if l, ok := parseLayout(text); l.String() != want || ok != (want != "") {
			t.Errorf("%q gave %q, %v; want %q", text, l, ok, want)
		}
	}
}

// For each set of brokers that are up and of those that are retired, a client that
// has only the stamps must give a key the queue that the record does, or none.
func TestStampsAgreeWithTheRecord(t *testing.T) {
	for retired := range 7 {
		for up := 1; up < 8; up++ {
			l := layout{{"a", 8, retired&1 != 0}, {"b", 3, retired&2 != 0}, {"c", 16, retired&4 != 0}}
			shares := map[string]share{"later": {broker: &broker{name: "later"}, queues: 8, writes: 8, stamp: readStamp(l.flagFor("later"))}}
			for i, b := range l {
				if up>>i&1 != 0 {
					shares[b.broker] = share{broker: &broker{name: b.broker}, queues: 16, writes: 16, stamp: readStamp(l.flagFor(b.broker) | rocketFlags)}
				}
			}
			want, got := l.homes(shares), stampedLayout(shares).homes(shares)
			allHere := up|retired == 7
			if !slices.EqualFunc(want, got, func(want, got home) bool {
				return got.writable && got.target == want.target || !got.writable && !allHere
			}) {
				t.Errorf("with %03b up and %03b retired, the stamps give\n%v, want\n%v", up, retired, got, want)
			}
		}
	}
	if flag := (layout{{broker: "a", queues: 8}, {broker: "b", queues: 200}}).flagFor("a"); flag != 0 {
		t.Errorf("a layout that stamps cannot hold has the stamp %+v", readStamp(flag))
	}
}

func TestKeysOfRemovedQueues(t *testing.T) {
	for _, c := range []struct {
		queues, writes int
		want           string
	}{{4, 4, "[0 1 2 3]"}, {8, 8, "[0 1 2 3]"}, {4, 2, "[0 1 waits waits]"}, {2, 2, "[0 1 0 1]"}} {
		var got []string
		for _, h := range (layout{{broker: "a", queues: 4}}).homes(map[string]share{"a": {queues: c.queues, writes: c.writes}}) {
			got = append(got, map[bool]string{true: fmt.Sprint(h.queue), false: "waits"}[h.writable])
		}
		if fmt.Sprint(got) != c.want {
			t.Errorf("with %d of %d queues written, the keys go to %v, want %s", c.writes, c.queues, got, c.want)
		}
	}
}
