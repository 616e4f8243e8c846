package main

import (
	"errors"
	"io"
	"math/rand/v2"
	"os"
	"sync"
	"syscall"
	"time"

	"github.com/mq/mq"
)

// kind is what is done with a message.
type kind int

const (
	plain kind = iota
	delayed
	retried
	keyed // in the ordered group, where the broker has order
	hung  // its handler does not return until the last fault is over
	committed
	rolledBack
	committedSilently // the producer leaves both of these to the checker
	abandoned
)

func (k kind) String() string {
	return [...]string{"plain", "delayed", "retried", "keyed", "hung", "committed", "rolled back", "committed silently", "abandoned"}[k]
}

func (k kind) transactional() bool { return k >= committed }

const (
	hungNumber = 100
	// Keyed messages come in runs, so that those of one key are unconfirmed together.
	keyedRun, runsPerKeyedRun = 16, 10
)

func inKeyedRun(number int) bool { return number/keyedRun%runsPerKeyedRun == 1 }

// traitsOf derives a message's kind and its delay from its number, so that every
// process agrees on them.
func traitsOf(seed uint64, number int) (kind, time.Duration) {
	random := rand.New(rand.NewPCG(seed, uint64(number)))
	share, delay := random.IntN(1000), time.Duration(1+random.IntN(3000))*time.Millisecond
	switch {
	case number == hungNumber:
		return hung, delay
	case inKeyedRun(number):
		return keyed, delay / 10
	}
	for k, limit := range []int{plain: 840, delayed: 890, retried: 940, committed: 986, rolledBack: 996, committedSilently: 998} {
		if share < limit {
			return kind(k), delay
		}
	}
	return abandoned, delay
}

// isDelayed reports whether a message is published with its delay.
func isDelayed(k kind, number int) bool { return k == delayed || k == committed && number%10 == 0 }

// isRetried reports whether a message's first attempt fails.
func isRetried(k kind, number int) bool { return k == retried || k == keyed && number%97 == 0 }

// isTimed reports whether a message waits in the broker's timer: for its delay,
// its retry or its check.
func isTimed(seed uint64, number int) bool {
	k, _ := traitsOf(seed, number)
	return isDelayed(k, number) || k == retried || k == committedSilently
}

// database holds the outcome of each transaction's local work, a byte at the
// message's number. All processes share it, and it outlives a kill -9.
type database struct {
	mu   sync.Mutex // a file lock does not keep goroutines apart
	file *os.File
}

func openDatabase(path string) (*database, error) {
	file, err := os.OpenFile(path, os.O_RDWR|os.O_CREATE, 0o600)
	return &database{file: file}, err
}

// decide records an outcome unless there is one, and returns the one that stands.
// A checker so fences off local work that has not committed yet.
func (db *database) decide(number int, outcome mq.TxState) (mq.TxState, error) {
	db.mu.Lock()
	defer db.mu.Unlock()
	fd := int(db.file.Fd())
	if err := syscall.Flock(fd, syscall.LOCK_EX); err != nil {
		return mq.TxUnknown, err
	}
	defer func() { _ = syscall.Flock(fd, syscall.LOCK_UN) }()

	if earlier, err := db.outcome(number); err != nil || earlier != mq.TxUnknown {
		return earlier, err
	}
	_, err := db.file.WriteAt([]byte{byte(outcome)}, int64(number))
	return outcome, err
}

func (db *database) outcome(number int) (mq.TxState, error) {
	var record [1]byte
	if _, err := db.file.ReadAt(record[:], int64(number)); err != nil && !errors.Is(err, io.EOF) {
		return mq.TxUnknown, err
	}
	return mq.TxState(record[0]), nil
}
