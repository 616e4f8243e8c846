package upgrade

import (
	"database/sql"
	"path/filepath"
	"testing"
	"time"

	"github.com/mq/mq"
	"github.com/mq/mq/internal/testbroker"
	"github.com/mq/mq/internal/upgrade/peer"
	"github.com/mq/mq/mqsql"
)

// onDatabases gives each database a broker, and the test a way to start processes that use both.
func onDatabases(t *testing.T, test func(s *service, start func(version) *process, ordered bool)) {
	t.Parallel()
	for dialect, broker := range map[mqsql.Dialect]testbroker.Name{mqsql.SQLite: testbroker.NSQ, mqsql.Postgres: testbroker.Rabbit, mqsql.MySQL: testbroker.Rocket} {
		t.Run(string(dialect), func(t *testing.T) {
			t.Parallel()
			s, tables := newService(t, broker), newTables(t, dialect)
			test(s, func(v version) *process {
				p := s.start(v)
				p.do("OpenStore", tables)
				return p
			}, broker != testbroker.NSQ)
		})
	}
}

func newTables(t *testing.T, dialect mqsql.Dialect) peer.Tables {
	tables := peer.Tables{Dialect: dialect, Prefix: "upgrade_" + mq.NewID()[:12] + "_"}
	switch dialect {
	case mqsql.Postgres:
		tables.Driver, tables.Address = "pgx", testbroker.URL(t, testbroker.Postgres)
	case mqsql.MySQL:
		tables.Driver, tables.Address = "mysql", testbroker.URL(t, testbroker.MariaDB)
	case mqsql.SQLite:
		tables.Driver, tables.Address = "sqlite", filepath.Join(t.TempDir(), "db")+"?_pragma=busy_timeout(30000)&_pragma=journal_mode(wal)"
	}
	t.Cleanup(func() {
		db, err := sql.Open(tables.Driver, tables.Address)
		must(t, err)
		for _, table := range []string{"outbox", "holds", "inbox", "fences", "state"} {
			_, err := db.Exec("DROP TABLE IF EXISTS " + tables.Prefix + table)
			must(t, err)
		}
		must(t, db.Close())
	})
	return tables
}

func backlog(p *process) (b mqsql.Backlog) {
	p.ask("Backlog", none, &b)
	return b
}

func TestStoredOutbox(t *testing.T) {
	onDatabases(t, func(s *service, start func(version) *process, ordered bool) {
		old := start(released)
		old.do("Relay", true)
		s.send(old, "Enqueue", keyed(16)...)
		s.until("they are held", func() bool { return backlog(old).Held == 16 })
		old.do("Close", none)
		old = start(released)
		s.send(old, "Enqueue", append(keyed(16), delayed(message("delayed")), message(""))...)
		old.do("Close", none)

		current := start(present)
		current.do("Subscribe", s.member(ordered))
		current.do("Relay", false)
		s.until("the outbox is empty", func() bool { return backlog(current).Messages == 0 })
		s.audit()
		s.auditTimestamps()
		if ordered {
			s.auditOrder()
		}
	})
}

func TestStoredInbox(t *testing.T) {
	onDatabases(t, func(s *service, start func(version) *process, ordered bool) {
		old, member, handled := start(released), s.member(ordered), message("key")
		member.Inbox = true
		old.do("Subscribe", member)
		s.send(old, "Publish", handled)
		s.awaitAll()
		old.do("Close", none)

		current, duplicate := start(present), message("key")
		duplicate.ID = handled.ID
		current.do("Subscribe", member)
		current.do("Publish", peer.Batch{Topic: s.topic, Messages: []mq.Message{duplicate}})
		s.send(current, "Publish", message("key"))
		s.audit()
		if s.has(peer.Finished, duplicate) {
			s.Error("a message in the inbox was handled again")
		}
	})
}

func TestRollingOutboxAndSend(t *testing.T) {
	onDatabases(t, func(s *service, start func(version) *process, ordered bool) {
		leaving := start(released)
		leaving.do("Relay", false)
		s.start(present).do("Subscribe", s.member(ordered))
		for _, v := range []version{present, released} {
			joining := start(v)
			joining.do("Relay", false)
			for _, p := range []*process{leaving, joining, leaving, joining} {
				s.send(p, "Enqueue", keyed(16)...)
			}

			// Only the other version can check these.
			leaving.do("JoinProducers", s.producer(time.Hour))
			s.send(leaving, "SendUndecided", undecided()...)
			leaving.do("Close", none)
			joining.do("JoinProducers", s.producer(time.Second))
			s.awaitAll()
			joining.do("Close", none) // with its checker
			leaving = start(v)
			leaving.do("Relay", false)
		}
		s.audit()
		if ordered {
			s.auditOrder()
		}
	})
}
