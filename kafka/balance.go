package kafka

import (
	"cmp"
	"slices"
)

// claim is what a member tells the leader at each rebalance, as JSON.
type claim struct {
	// Slots is how many it knows of.
	Slots int `json:"slots"`
	// Held are those that it has not given up, the ones that it would rather keep first.
	Held   []int `json:"held,omitempty"`
	Paused bool  `json:"paused,omitempty"`
}

// balance shares the slots evenly among the members that are not paused, and moves as few as
// it can. A slot that is to move goes to nobody, until its holder has given it up and joined again.
func balance(claims map[string]claim) map[string][]int {
	var takers []string
	held, slots := map[int]bool{}, 1<<30
	for id, c := range claims {
		if slots = min(slots, c.Slots); !c.Paused {
			takers = append(takers, id)
		}
		for _, slot := range c.Held {
			held[slot] = true
		}
	}
	shares, kept := map[string][]int{}, map[int]bool{}
	if len(takers) == 0 {
		for id := range claims {
			takers = append(takers, id)
		}
	}
	slices.SortFunc(takers, func(a, b string) int { return cmp.Or(len(claims[b].Held)-len(claims[a].Held), cmp.Compare(a, b)) })
	quota := func(rank int) int { return (slots + len(takers) - 1 - rank) / len(takers) }

	for rank, id := range takers {
		for _, slot := range claims[id].Held {
			if len(shares[id]) < quota(rank) && slot < slots && !kept[slot] {
				shares[id], kept[slot] = append(shares[id], slot), true
			}
		}
	}
	for slot := range slots {
		neediest := ""
		for rank, id := range takers {
			if len(shares[id]) < quota(rank) && (neediest == "" || len(shares[id]) < len(shares[neediest])) {
				neediest = id
			}
		}
		if !held[slot] && neediest != "" {
			shares[neediest] = append(shares[neediest], slot)
		}
	}
	return shares
}
