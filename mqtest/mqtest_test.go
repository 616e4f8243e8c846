package mqtest

import (
	"os"
	"os/exec"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/mq/mq/mem"
	"github.com/mq/mq/mqtest/internal/tap"
)

// defectVariable names the defect that TestBrokenDriver is to have.
const defectVariable = "MQTEST_DEFECT"

// TestBrokenDriver is meant to fail, in a process that TestSuiteCatches starts.
func TestBrokenDriver(t *testing.T) {
	broken, chosen := defects[os.Getenv(defectVariable)]
	if !chosen {
		t.Skip("only TestSuiteCatches runs this")
	}
	patience = 12 * time.Second
	Run(t, Broker{Driver: tap.Driver(mem.Driver, broken.hooks), URL: "mem://broken", InProcess: true, CountsRedeliveries: true})
}

// The same checks pass on the sound driver, in package mem.
func TestSuiteCatches(t *testing.T) {
	self, err := os.Executable()
	if err != nil {
		t.Fatal(err)
	}
	var children sync.WaitGroup
	for name, broken := range defects {
		children.Go(func() {
			t.Run(name, func(t *testing.T) {
				cmd := exec.CommandContext(t.Context(), self, "-test.short", "-test.timeout=2m", "-test.run=^TestBrokenDriver$/"+broken.caughtBy)
				cmd.Env = append(os.Environ(), defectVariable+"="+name)
				output, err := cmd.CombinedOutput()
				if err == nil || !strings.Contains(string(output), broken.complaint) {
					t.Errorf("%s did not fail with %q:\n%s", broken.caughtBy, broken.complaint, output)
				}
			})
		})
	}
	children.Wait()
}
