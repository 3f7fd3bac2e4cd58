package gpu

import (
	"context"
	"os"
	"path/filepath"
	"testing"
	"testing/synctest"
	"time"

	"github.com/gpuhotplug/gpuhotplug/internal/testenv"
)

// asksTheDriver tells by a name that changes in the driver alone.
func (m machine) asksTheDriver(ids ...string) bool {
	m.set("gpus", "GPU-a 1 00000000:10:00.0 Renamed\nGPU-b 0 00000000:1B:00.0 Second\n")
	gpus, err := m.Known(ids)
	testenv.Must(m.t, err)
	return gpus[0].Name == "Renamed"
}

func TestTheLastInventoryStandsInOnlyWhileItHolds(t *testing.T) {
	makeAnew := func(entry string) func(machine) {
		return func(m machine) {
			testenv.Must(m.t, os.Rename(filepath.Join(m.dir, entry), filepath.Join(m.dir, "old")))
			m.set(entry, "")
		}
	}
	const module, binding, config = "sys/module/nvidia", "sys/bus/pci/drivers/nvidia/0000:1b:00.0", "sys/bus/pci/devices/0000:1b:00.0/config"
	lose := func(m machine) {
		m.set("faults", "* GPU-b lost")
		_, err := m.Inventory()
		testenv.Must(m.t, err)
	}
	for name, test := range map[string]struct {
		change func(machine)
		ids    []string
		asks   bool
	}{
		"nothing has changed":     {func(machine) {}, []string{"GPU-a", "1::3"}, false},
		"all are wanted":          {func(machine) {}, nil, false},
		"a new GPU is wanted":     {func(machine) {}, []string{"GPU-a", "GPU-c"}, true},
		"a major has changed":     {func(m machine) { m.set("proc/devices", "195 nvidia\n") }, nil, true},
		"the module was reloaded": {makeAnew(module), nil, true},
		"a GPU was bound again":   {makeAnew(binding), nil, true},
		"a GPU is off the bus":    {func(m machine) { m.set(config, "\xff\xff\xff\xff") }, []string{"GPU-b"}, true},
		"a wanted GPU had failed": {lose, []string{"GPU-b"}, true},
		"one of all had failed":   {lose, nil, true},
		"another GPU has failed":  {lose, []string{"GPU-a"}, false},
	} {
		t.Run(name, func(t *testing.T) {
			m := newMachine(t)
			m.set(module, "")
			m.set(binding, "")
			m.set(config, "\xde\x10\x30\x23")
			_, err := m.Known(nil)
			testenv.Must(t, err)
			test.change(m)
			if got := m.asksTheDriver(test.ids...); got != test.asks {
				t.Errorf("the driver is asked: %v, want %v", got, test.asks)
			}
		})
	}
}

func TestAnInventoryIsTakenAtTheStartAndAfterUse(t *testing.T) {
	m := newMachine(t)
	synctest.Test(t, func(t *testing.T) {
		m.Driver = New(m.root, m.setting) // with channels of the bubble
		ctx, cancel := context.WithCancel(t.Context())
		defer cancel()
		go m.Run(ctx)
		synctest.Wait()
		m.set("faults", "* GPU-b lost")
		time.Sleep(time.Hour)
		if m.asksTheDriver() {
			t.Fatal("there was no inventory to rely on, or the driver was woken at rest")
		}
		time.Sleep(2 * refreshDelay)
		if gpus := m.last.Load().gpus; len(gpus[1].Nodes) > 0 {
			t.Errorf("the lost GPU is still %+v", gpus[1])
		}
	})
}
