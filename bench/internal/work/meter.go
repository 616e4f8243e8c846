package work

import (
	"errors"
	"os"
	"runtime"
	"runtime/pprof"
	"slices"
	"sync/atomic"
	"syscall"
	"time"

	"github.com/prometheus/procfs"
)

// meter takes a reading at each end of the timed part.
type meter struct {
	profile string
	file    *os.File
	first   reading
	sample  Sample
	err     error
}

type reading struct {
	at              time.Time
	messages        int64
	cpu, machineCPU time.Duration
	allocs          uint64
	peakMiB         float64
}

func (m *meter) read(messages *atomic.Int64) reading {
	var memory runtime.MemStats
	runtime.ReadMemStats(&memory)
	var usage syscall.Rusage
	m.err = errors.Join(m.err, syscall.Getrusage(syscall.RUSAGE_SELF, &usage))
	r := reading{
		at: time.Now(), messages: messages.Load(),
		cpu: time.Duration(usage.Utime.Nano() + usage.Stime.Nano()), allocs: memory.Mallocs,
	}
	m.err = errors.Join(m.err, r.readProc())
	return r
}

// readProc has the peak from /proc because getrusage counts the parent's too.
func (r *reading) readProc() error {
	fs, err := procfs.NewDefaultFS()
	if err != nil {
		return err
	}
	self, err := fs.Self()
	if err != nil {
		return err
	}
	status, statusErr := self.NewStatus()
	stat, statErr := fs.Stat()
	busy := stat.CPUTotal
	r.machineCPU = time.Duration((busy.User + busy.Nice + busy.System + busy.IRQ + busy.SoftIRQ) * float64(time.Second))
	r.peakMiB = float64(status.VmHWM) / (1 << 20)
	return errors.Join(statusErr, statErr)
}

func (m *meter) begin(messages *atomic.Int64) {
	if m.profile != "" {
		if m.file, m.err = os.Create(m.profile); m.err == nil {
			m.err = pprof.StartCPUProfile(m.file)
		}
	}
	m.first = m.read(messages)
}

// end works out the sample. idle is time that does not count towards the rate.
func (m *meter) end(messages *atomic.Int64, idle time.Duration) {
	first, last := m.first, m.read(messages)
	if m.file != nil {
		pprof.StopCPUProfile()
		m.err = errors.Join(m.err, m.file.Close())
	}
	m.sample = Sample{Resident: last.peakMiB}
	n := float64(last.messages - first.messages)
	if n == 0 {
		m.err = errors.Join(m.err, errors.New("the run was too short to time"))
		return
	}
	cpu := last.cpu - first.cpu
	if busy := last.at.Sub(first.at) - idle; busy > 0 {
		m.sample.Rate = n / busy.Seconds()
	}
	m.sample.CPU = cpu.Seconds() * 1e6 / n
	m.sample.OtherCPU = max(0, last.machineCPU-first.machineCPU-cpu).Seconds() * 1e6 / n
	m.sample.Allocs = float64(last.allocs-first.allocs) / n
}

// idle measures a time in which no message moves.
func (m *meter) idle(d time.Duration) {
	var none atomic.Int64
	first := m.read(&none)
	time.Sleep(d)
	last := m.read(&none)
	m.sample = Sample{Resident: last.peakMiB, Load: 100 * (last.cpu - first.cpu).Seconds() / last.at.Sub(first.at).Seconds()}
}

// latencies keeps the latest timings.
type latencies struct{ added atomic.Int64 }

func (l *latencies) add(d time.Duration) {
	timings[(l.added.Add(1)-1)%int64(len(timings))].Store(int64(d))
}

// percentiles are in milliseconds, by nearest rank.
func (l *latencies) percentiles() (p50, p99 float64) {
	sorted := make([]int64, min(l.added.Load(), int64(len(timings))))
	if len(sorted) == 0 {
		return 0, 0
	}
	for i := range sorted {
		sorted[i] = timings[i].Load()
	}
	slices.Sort(sorted)
	rank := func(percent int) float64 { return float64(sorted[(len(sorted)*percent-1)/100]) / 1e6 }
	return rank(50), rank(99)
}
