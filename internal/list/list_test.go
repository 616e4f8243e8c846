package list

import (
	"math/rand/v2"
	"slices"
	"testing"
)

func TestListMatchesASlice(t *testing.T) {
	type item struct{ node Node[item] }
	random := rand.New(rand.NewPCG(1, 1))
	var items [8]item
	var lists [2]List[item]
	var models [2][]*item
	for range 5000 {
		it, target := &items[random.IntN(len(items))], random.IntN(3)
		for i := range models {
			models[i] = slices.DeleteFunc(models[i], func(other *item) bool { return other == it })
		}
		if target == len(lists) {
			it.node.Unlink()
		} else {
			lists[target].Push(&it.node, it)
			models[target] = append(models[target], it)
		}
		for i := range lists {
			if !slices.Equal(slices.Collect(lists[i].All()), models[i]) || lists[i].Len() != len(models[i]) {
				t.Fatalf("list %d differs from its model", i)
			}
		}
	}
}
