package testbroker

import (
	"os"
	"os/exec"
	"path/filepath"
)

// Python returns an interpreter that has the packages of a requirements file, for tests
// beside a broker's Python clients. They are fetched once, into the user's cache.
func Python(t T, requirements string) string {
	t.Helper()
	list, err := os.ReadFile(requirements)
	check(t, err)
	dir, err := cached("python-"+fingerprint(string(list)), func(dir string) error {
		progressf("fetching the packages of %s", requirements)
		if err := run(exec.CommandContext(t.Context(), "python3", "-m", "venv", dir)); err != nil {
			return err
		}
		return run(exec.CommandContext(t.Context(), filepath.Join(dir, "bin", "pip"), "install", "--quiet", "--requirement", requirements))
	})
	check(t, err)
	return filepath.Join(dir, "bin", "python")
}
