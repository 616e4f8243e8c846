package nats

import "time"

func init() { trimEvery = 200 * time.Millisecond }
