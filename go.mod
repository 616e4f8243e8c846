module github.com/mq/mq

go 1.26.0
