package recipes_test

import (
	"context"

	"github.com/mq/mq"
	_ "github.com/mq/mq/mem"
)

var ctx = context.Background()

func open() *mq.Client { return must(mq.Open(ctx, "mem://"+mq.NewID())) }

func must[T any](value T, err error) T {
	check(err)
	return value
}

func check(err error) {
	if err != nil {
		panic(err)
	}
}
