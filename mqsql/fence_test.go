package mqsql

import (
	"database/sql"
	"errors"
	"path/filepath"
	"testing"
	"time"

	"github.com/mq/mq"
)

func TestASenderThatSleptPastItsFenceIsStopped(t *testing.T) {
	db, err := sql.Open("sqlite", filepath.Join(t.TempDir(), "db"))
	if err != nil {
		t.Fatal(err)
	}
	defer db.Close() //nolint:errcheck // nothing is left to write
	s, err := newStore(db, SQLite, []Option{WithRetention(minRetention)})
	if err = errors.Join(err, s.createTables(t.Context())); err != nil {
		t.Fatal(err)
	}

	f := newFence(time.Now().Add(-minRetention-time.Minute), "orders")
	if state, err := s.outcome(t.Context(), f); state != mq.TxRollback {
		t.Fatalf("the checker said %v, %v", state, err)
	}
	if pruned, err := s.Prune(t.Context()); pruned != 1 {
		t.Fatalf("Prune = %d, %v", pruned, err)
	}
	state, err := s.runFenced(t.Context(), f, func(*sql.Tx) error { return nil })
	if state != mq.TxRollback || !errors.Is(err, mq.ErrTxAborted) {
		t.Errorf("the transaction ended in %v, %v", state, err)
	}
}
