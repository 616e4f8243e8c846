package driver

import (
	"maps"
	"slices"
	"sync"
)

var registry = struct {
	sync.RWMutex
	drivers map[string]Driver
}{drivers: map[string]Driver{}}

// Register makes mq.Open use d for URLs of a lower-case scheme. An adapter calls
// it from init. It panics if the scheme is taken.
func Register(scheme string, d Driver) {
	registry.Lock()
	defer registry.Unlock()
	if _, taken := registry.drivers[scheme]; taken {
		panic("mq: two drivers registered for " + scheme + "://")
	}
	registry.drivers[scheme] = d
}

// Lookup returns the driver that is registered for a scheme.
func Lookup(scheme string) (Driver, bool) {
	registry.RLock()
	defer registry.RUnlock()
	d, ok := registry.drivers[scheme]
	return d, ok
}

// Schemes lists the registered schemes in order.
func Schemes() []string {
	registry.RLock()
	defer registry.RUnlock()
	return slices.Sorted(maps.Keys(registry.drivers))
}
