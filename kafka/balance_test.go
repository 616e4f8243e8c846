package kafka

import (
	"fmt"
	"maps"
	"math/rand/v2"
	"slices"
	"testing"
)

// Members join, leave and pause at random. No slot may have two holders, and two rounds must
// leave all of them shared evenly.
func TestBalance(t *testing.T) {
	const slots = 8
	random, claims := rand.New(rand.NewPCG(1, 2)), map[string]claim{"stays": {Slots: slots}}
	for range 2000 {
		id := fmt.Sprint(random.IntN(12))
		if c, member := claims[id]; member && random.IntN(2) == 0 {
			delete(claims, id)
		} else {
			claims[id] = claim{Slots: slots, Held: c.Held, Paused: random.IntN(4) == 0}
		}
		for round := range 3 {
			before, shares := maps.Clone(claims), balance(claims)
			for id, c := range claims {
				for other, theirs := range before {
					if other != id && slices.ContainsFunc(shares[id], func(slot int) bool { return slices.Contains(theirs.Held, slot) }) {
						t.Fatalf("%s got %v while %s held %v", id, shares[id], other, theirs.Held)
					}
				}
				if round == 2 && !slices.Equal(c.Held, shares[id]) {
					t.Fatalf("%s went from %v to %v with nothing changed", id, c.Held, shares[id])
				}
				c.Held = shares[id]
				claims[id] = c
			}
		}
		var all, sizes []int
		for id, c := range claims {
			if all = append(all, c.Held...); !c.Paused {
				sizes = append(sizes, len(c.Held))
			} else if len(c.Held) > 0 {
				t.Fatalf("%s is paused, and holds %v", id, c.Held)
			}
		}
		if slices.Sort(all); len(all) != slots || len(slices.Compact(all)) != slots || slices.Max(sizes) > slices.Min(sizes)+1 {
			t.Fatalf("the shares are %+v", claims)
		}
	}
}
