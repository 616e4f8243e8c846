package testbroker

import (
	"context"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"syscall"
)

// Database is a SQL server with an empty database, mq, and [User] as its administrator.
type Database struct {
	*Node
	URL string // a URL for pgx, or a DSN for go-sql-driver/mysql
}

// StartPostgres starts a private PostgreSQL. Each of its connections is a
// process of its own, which Pause does not reach.
func StartPostgres(t T) *Database {
	t.Helper()
	return startDatabase(t, Postgres, newPostgres)
}

// StartMariaDB starts a private MariaDB.
func StartMariaDB(t T) *Database {
	t.Helper()
	return startDatabase(t, MariaDB, newMariaDB)
}

func startDatabase(t T, name Name, describe func(context.Context, placer) (*Database, error)) *Database {
	t.Helper()
	gate(t, name)
	db, err := describe(t.Context(), private(t))
	check(t, err)
	startAll(t, db.Node)
	return db
}

func postgresURL(addr string) string {
	return fmt.Sprintf("postgres://%s:%s@%s/mq?sslmode=disable", User, Password, addr)
}

func mariaDBDSN(addr string) string { return fmt.Sprintf("%s:%s@tcp(%s)/mq", User, Password, addr) }

// nobody is the account in which root runs PostgreSQL, which refuses to be root.
const nobody = 65534

func newPostgres(ctx context.Context, place placer) (*Database, error) {
	bin, err := installPostgres(ctx)
	if err != nil {
		return nil, err
	}
	s, err := place("postgres")
	if err != nil {
		return nil, err
	}
	server := filepath.Join(bin, "postgres")
	n := newNode(s, "ready to accept connections", server, "-D", s.path("data"), "-h", loopback, "-p", s.port(0),
		"-c", "unix_socket_directories=", "-c", "max_connections=300")
	n.env = []string{"LC_ALL=C"}
	n.stopSignal = syscall.SIGINT // SIGTERM would wait for every client to leave
	if os.Geteuid() == 0 {
		n.user = &syscall.Credential{Uid: nobody, Gid: nobody}
	}
	err = fillOnce(s.path("data"), func(data string) error {
		if err := errors.Join(os.Mkdir(data, 0o700), s.write("password", Password)); err != nil {
			return err
		}
		if n.user != nil {
			err := errors.Join(os.Chmod(s.dir, 0o711), os.Chown(data, nobody, nobody), os.Chown(s.path("password"), nobody, nobody))
			if err != nil {
				return err
			}
		}
		if err := run(n.command(ctx, filepath.Join(bin, "initdb"), "-D", data, "--no-sync", "--encoding=UTF8",
			"--auth=scram-sha-256", "--username="+User, "--pwfile="+s.path("password"))); err != nil {
			return err
		}
		create := n.command(ctx, server, "--single", "-F", "-D", data, "postgres")
		create.Stdin = strings.NewReader("CREATE DATABASE mq\n")
		return run(create)
	})
	return &Database{Node: n, URL: postgresURL(n.Addr)}, err
}

func installPostgres(ctx context.Context) (bin string, err error) {
	if initdb := findProgram("initdb", "/usr/lib/postgresql/*/bin/initdb"); initdb != "" {
		return filepath.Dir(initdb), nil
	}
	prefix := "/var/cache/mq-testbroker/postgresql" // root's own cache is closed to other accounts
	if os.Geteuid() != 0 {
		if prefix, err = cachePath("postgresql"); err != nil {
			return "", err
		}
	}
	return filepath.Join(prefix, "bin"), fillOnce(prefix, conda(ctx, "postgresql"))
}

func newMariaDB(ctx context.Context, place placer) (*Database, error) {
	server, env, err := installMariaDB(ctx)
	if err != nil {
		return nil, err
	}
	s, err := place("mariadb")
	if err != nil {
		return nil, err
	}
	base := filepath.Dir(filepath.Dir(server))
	common := []string{"--no-defaults", "--basedir=" + base, "--datadir=" + s.path("data"), "--skip-name-resolve", "--innodb-log-file-size=32M"}
	if os.Geteuid() == 0 {
		common = append(common, "--user=root")
	}
	n := newNode(s, "ready for connections", slices.Concat([]string{server}, common, []string{
		"--bind-address=" + loopback, "--port=" + s.port(0), "--socket=" + s.path("socket"), "--tmpdir=" + s.dir,
		"--character-set-server=utf8mb4", "--max-connections=300", "--init-file=" + s.path("init.sql"),
	})...)
	n.env = env
	err = errors.Join(
		s.write("init.sql", configFile("mariadb.sql")),
		fillOnce(s.path("data"), func(string) error {
			return run(n.command(ctx, filepath.Join(base, "bin", "mariadb-install-db"), append(common, "--skip-test-db")...))
		}))
	return &Database{Node: n, URL: mariaDBDSN(n.Addr)}, err
}

// installMariaDB returns the server and the environment that it needs.
// conda-forge has none, so a missing one is unpacked from the system's packages.
func installMariaDB(ctx context.Context) (server string, env []string, err error) {
	if server := findProgram("mariadbd", "/usr/sbin/mariadbd"); server != "" {
		return server, nil, nil
	}
	dir, err := cached("mariadb", func(dir string) error {
		if !onPath("apt-get") {
			return errors.New("cannot find mariadbd: install MariaDB's server")
		}
		progressf("fetching MariaDB with apt-get")
		return run(exec.CommandContext(ctx, "sh", "-c", configFile("unpack-debs.sh"), "sh", dir,
			"mariadb-server-core", "mariadb-client-core"))
	})
	libraries, _ := filepath.Glob(filepath.Join(dir, "usr", "lib", "*-linux-*"))
	return filepath.Join(dir, "usr", "sbin", "mariadbd"), []string{"LD_LIBRARY_PATH=" + strings.Join(libraries, ":")}, err
}
