package metrics

import (
	"fmt"
	"slices"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	"github.com/gpuhotplug/gpuhotplug/api"
)

// attach reports an attachment in a namespace, and returns a function that ends it.
func attach(m *Metrics, id, uuid, namespace string, labels map[string]string) (detach func()) {
	a := api.Attachment{
		ID: id, State: api.StateAttached, Namespace: namespace, GPU: api.GPU{UUID: uuid}, AttachedAt: time.Now(), Labels: api.NewLabels(labels),
	}
	m.Event(api.Event{Type: api.EventAdded, Attachment: &a})
	return func() {
		a.State = api.StateDetached
		m.Event(api.Event{Type: api.EventRemoved, Attachment: &a})
	}
}

func TestEveryKeyGetsAValidNameOfItsOwn(t *testing.T) {
	got := newPodLabels([]string{"team", "example.com/cost-center", "9", "id", "a.b", "a/b", "a_b_2", "a-b"}).names
	want := []string{"label_team", "label_example_com_cost_center", "label_9", "label_id", "label_a_b", "label_a_b_2", "label_a_b_2_2", "label_a_b_3"}
	if !slices.Equal(got, want) {
		t.Errorf("got %q, want %q", got, want)
	}
}

func TestGPUSecondsAreSplitByTheChosenLabels(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		m := New(healthyNode())
		m.SetPodLabels([]string{"a.b", "a/b"})
		attach(m, "both", "GPU-a", "ml", map[string]string{"a.b": "x", "a/b": "y"})
		attach(m, "second", "GPU-b", "ml", map[string]string{"a/b": "x"})
		attach(m, "none", "GPU-c", "ml", nil)
		attach(m, "empty", "GPU-d", "ml", map[string]string{"a.b": ""})
		time.Sleep(time.Second)
		wantSeries(t, m, `gpu_seconds_total{label_a_b="x",label_a_b_2="y",target_namespace="ml"} 1`,
			`gpu_seconds_total{label_a_b_2="x",target_namespace="ml"} 1`, `gpu_seconds_total{target_namespace="ml"} 2`,
			`attachment_info{id="second",label_a_b_2="x",slave_pod="",target_container="",target_namespace="ml",target_pod="",uuid="GPU-b"} 1`)
	})
}

func TestAChangeOfKeysNeitherLosesNorRepeatsTime(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		m := New(healthyNode())
		m.SetPodLabels([]string{"team", "user"})
		attach(m, "a", "GPU-a", "ml", map[string]string{"team": "vision", "user": "ann"})
		for i, keys := range [][]string{{"team"}, {"project", "team"}, nil} {
			time.Sleep(time.Second << i)
			m.SetPodLabels(keys)
		}
		time.Sleep(8 * time.Second)
		wantSeries(t, m, `gpu_seconds_total{label_team="vision",label_user="ann",target_namespace="ml"} 1`,
			`gpu_seconds_total{label_team="vision",target_namespace="ml"} 6`, `gpu_seconds_total{target_namespace="ml"} 8`,
			`!attachment_info{id="a",label_`)
	})
}

func useOnce(m *Metrics, namespace, team string) {
	detach := attach(m, "a", "GPU-a", namespace, map[string]string{"team": team})
	time.Sleep(time.Second)
	detach()
}

func TestATenantsValuesCannotCrowdOutAnotherNamespace(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		m := New(healthyNode())
		m.SetPodLabels([]string{"team"})
		for i := range maxLabelSetsOnNode + maxLabelSets {
			useOnce(m, "noisy", fmt.Sprint(i))
		}
		useOnce(m, "noisy", "0")
		useOnce(m, "ml", "vision")
		wantSeries(t, m, `gpu_seconds_total{label_team="0",target_namespace="noisy"} 2`,
			fmt.Sprint(`gpu_seconds_total{label_team="_other",target_namespace="noisy"} `, maxLabelSetsOnNode),
			`gpu_seconds_total{label_team="vision",target_namespace="ml"} 1`)
	})
}

func TestTheNodesLimitKeepsEachNamespacesTotal(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		m := New(healthyNode())
		m.SetPodLabels([]string{"team"})
		for i := range maxLabelSetsOnNode {
			useOnce(m, fmt.Sprint("namespace-", i/maxLabelSets), fmt.Sprint(i))
		}
		useOnce(m, "late", "speech")
		useOnce(m, "late", "vision")
		wantSeries(t, m, `gpu_seconds_total{label_team="_other",target_namespace="late"} 2`)
		if n := strings.Count(scrape(m), "\ngpuhotplug_gpu_seconds_total"); n != maxLabelSetsOnNode+1 {
			t.Errorf("there are %d series", n)
		}
		time.Sleep(accountRetention + time.Second)
		useOnce(m, "late", "vision")
		wantSeries(t, m, `gpu_seconds_total{label_team="vision",target_namespace="late"} 1`)
	})
}
