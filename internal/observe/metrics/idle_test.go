package metrics

import (
	"errors"
	"fmt"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/gpuhotplug/gpuhotplug/internal/nvidia/device"
)

// withDriver returns metrics by team, and the number of calls that they have made to the driver.
func withDriver(activity func(uuid string, since time.Time) (device.Activity, error)) (*Metrics, *atomic.Int32) {
	node, calls := healthyNode(), new(atomic.Int32)
	node.Activity = func(uuid string, since time.Time) (device.Activity, error) {
		calls.Add(1)
		return activity(uuid, since)
	}
	m := New(node)
	m.SetPodLabels([]string{"team"})
	return m, calls
}

func alwaysIdle(string, time.Time) (device.Activity, error) { return device.Activity{Known: true}, nil }

func attachTo(m *Metrics, team, uuid string) (detach func()) {
	return attach(m, team, uuid, "ml", map[string]string{"team": team})
}

func scrapeAfter(m *Metrics, delay time.Duration) {
	time.Sleep(delay)
	scrape(m)
	synctest.Wait()
}

func wantUse(t *testing.T, m *Metrics, team string, idle, busy int) {
	t.Helper()
	labels := fmt.Sprintf(`{label_team=%q,target_namespace="ml"} `, team)
	wantSeries(t, m, fmt.Sprint("gpu_idle_seconds_total", labels, idle), fmt.Sprint("gpu_busy_seconds_total", labels, busy))
}

func TestOnlyAGPUThatIsKnownNotToComputeIsIdle(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		jobEnded := time.Now().Add(40 * time.Second)
		m, _ := withDriver(func(uuid string, since time.Time) (device.Activity, error) {
			switch uuid {
			case "GPU-silent":
				return device.Activity{}, nil
			case "GPU-broken":
				return device.Activity{Known: true}, errors.New("lost")
			}
			return device.Activity{Known: true, Busy: uuid == "GPU-job" && since.Before(jobEnded)}, nil
		})
		for _, team := range []string{"unused", "job", "silent", "broken"} {
			attachTo(m, team, "GPU-"+team)
		}
		for range 3 {
			scrapeAfter(m, 30*time.Second)
		}
		wantUse(t, m, "unused", 90, 0)
		wantUse(t, m, "job", 30, 60)
		wantUse(t, m, "silent", 0, 0)
		wantUse(t, m, "broken", 0, 0)
	})
}

func TestReplicasShareACallAndCountFromTheirOwnStart(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		m, calls := withDriver(alwaysIdle)
		attachTo(m, "early", "GPU-a")
		time.Sleep(20 * time.Second)
		attachTo(m, "late", "GPU-a")
		scrapeAfter(m, 10*time.Second)
		wantUse(t, m, "early", 30, 0)
		wantUse(t, m, "late", 10, 0)
		if calls.Load() != 1 {
			t.Errorf("the driver was called %d times", calls.Load())
		}
	})
}

func TestALongGapBetweenScrapesIsNotIdle(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		m, _ := withDriver(alwaysIdle)
		attachTo(m, "vision", "GPU-a")
		scrapeAfter(m, maxSampledPeriod+time.Second)
		scrapeAfter(m, time.Minute)
		wantUse(t, m, "vision", 60, 0)
	})
}

func TestTheDriverIsAskedOnlyWhenThatIsOfUse(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		m, calls := withDriver(alwaysIdle)
		wantCalls := func(when string, want int32) {
			t.Helper()
			if synctest.Wait(); calls.Swap(0) != want {
				t.Errorf("%s: want %d calls", when, want)
			}
		}
		attachTo(m, "mig", "MIG-a")
		scrapeAfter(m, time.Minute)
		wantCalls("with only a MIG device", 0)
		wantUse(t, m, "mig", 0, 0)

		detach := attachTo(m, "vision", "GPU-a")
		time.Sleep(time.Hour)
		wantCalls("without a scrape", 0)
		for range 3 * sampleInterval / time.Second {
			scrapeAfter(m, time.Second)
		}
		wantCalls("with a scrape every second", 3)
		detach()
		scrapeAfter(m, time.Minute)
		wantCalls("after the detach", 0)
	})
}

func TestAGPUThatHangsHoldsUpNeitherAScrapeNorAnotherGPUsSample(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		hang := make(chan struct{})
		defer close(hang)
		m, calls := withDriver(func(uuid string, _ time.Time) (device.Activity, error) {
			if uuid == "GPU-hung" {
				<-hang
			}
			return device.Activity{Known: true}, nil
		})
		attachTo(m, "hung", "GPU-hung")
		attachTo(m, "vision", "GPU-a")
		scrapeAfter(m, 30*time.Second)
		scrapeAfter(m, 30*time.Second)
		wantUse(t, m, "vision", 30, 0)
		wantUse(t, m, "hung", 0, 0)
		if calls.Load() != 2 {
			t.Errorf("the driver was called %d times", calls.Load())
		}
	})
}
