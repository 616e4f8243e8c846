package testbroker

import (
	"context"
	"fmt"
	"hash/crc32"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"strings"
)

func cachePath(name string) (string, error) {
	cache, err := os.UserCacheDir()
	return filepath.Join(cache, "mq-testbroker", name), err
}

// cached returns a directory of the user's cache, filled the first time it is asked for.
func cached(name string, fill func(dir string) error) (string, error) {
	dir, err := cachePath(name)
	if err != nil {
		return "", err
	}
	return dir, fillOnce(dir, fill)
}

// fillOnce calls fill, with dir absent, unless some process has already done so
// successfully. It fills in place, since conda's packages cannot be moved.
func fillOnce(dir string, fill func(dir string) error) error {
	if err := os.MkdirAll(filepath.Dir(dir), 0o755); err != nil {
		return err
	}
	lock, err := lockFile(dir + ".lock")
	if err != nil {
		return err
	}
	defer func() { _ = lock.Close() }()
	complete := filepath.Join(dir, ".complete")
	if exists(complete) {
		return nil
	}
	if err := os.RemoveAll(dir); err != nil {
		return err
	}
	if err := fill(dir); err != nil {
		return err
	}
	return os.WriteFile(complete, nil, 0o600)
}

// conda returns a function that installs conda-forge's packages in a directory.
func conda(ctx context.Context, packages ...string) func(dir string) error {
	return func(dir string) error {
		list := strings.Join(packages, " and ")
		if !onPath("micromamba") {
			return fmt.Errorf("cannot find %s: install that, or install micromamba, which fetches it from conda-forge", list)
		}
		progressf("fetching %s from conda-forge", list)
		args := append([]string{"create", "--quiet", "--yes", "--prefix", dir, "--channel", "conda-forge"}, packages...)
		return run(exec.CommandContext(ctx, "micromamba", args...))
	}
}

// findProgram returns the real path of the first candidate that is installed, or
// "". A candidate is a name to find on PATH, or a pattern of absolute paths.
func findProgram(candidates ...string) string {
	for _, candidate := range candidates {
		if matches, _ := filepath.Glob(candidate); filepath.IsAbs(candidate) && len(matches) > 0 {
			candidate = matches[len(matches)-1]
		}
		if path, err := exec.LookPath(candidate); err == nil {
			if path, err = filepath.EvalSymlinks(path); err == nil {
				return path
			}
		}
	}
	return ""
}

func onPath(program string) bool { return findProgram(program) != "" }

func exists(path string) bool {
	_, err := os.Stat(path)
	return err == nil
}

var versionPattern = regexp.MustCompile(`^\d+\.\d+\.\d+$`)

// checkVersion guards the paths and files into which a version is written.
func checkVersion(product, version string) error {
	if !versionPattern.MatchString(version) {
		return fmt.Errorf("%s version %q is not three numbers, as in 1.2.3", product, version)
	}
	return nil
}

func askedVersion(variable string) string { return strings.TrimSpace(os.Getenv(variable)) }

// fingerprint names a cache entry after the source from which it is built.
func fingerprint(source string) string {
	return fmt.Sprintf("%08x", crc32.ChecksumIEEE([]byte(source)))
}
