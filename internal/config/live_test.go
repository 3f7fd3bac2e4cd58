package config

import (
	"context"
	"log/slog"
	"os"
	"slices"
	"strings"
	"testing"
	"testing/synctest"

	"github.com/google/go-cmp/cmp"
)

// everyKey sets each key to something other than its default.
const everyKey = `socket = "/s"
state_dir = "/state"
kubeconfig = "/k"
cri_socket = "/cri"
docker_socket = "/docker"
kubelet_dir = "/kubelet"
nvml_library = "/nvml.so"
` + everyLiveKey

const everyLiveKey = `driver_files = "none"
driver_capabilities = "video"
log_level = "debug"
metrics_address = 9479
slave_pod = {cpu = "0.1", memory = "64Mi", scheduler_name = "volcano", image = "pause:3", device_class = "large.example.com", priority = "target"}
chargeback = {labels = ["team"]}
[self_service]
namespaces = ["ml"]
namespace_selector = "team"
max_gpus_per_pod = 1
max_gpus_per_namespace_per_node = 1
default_ttl = "1h"
max_ttl = "2h"
default_idle = "1m"
default_idle_policy = "compute"
queue_patience = "1s"
resource = "nvidia.com/mig-1g.10gb"
[on_demand]
oversubscription = 4
wait = "1m"
release_after = 0
idle = "1h"
max_ttl = "2h"
`

func mustLoad(t *testing.T, text string) Config {
	t.Helper()
	c, err := loadText(t, text)
	if err != nil {
		t.Fatal(err)
	}
	c.File = ""
	return c
}

func TestUpdateAppliesEveryKeyThatNeedsNoRestart(t *testing.T) {
	live := NewLive(defaults())
	applied, needRestart := live.Update(mustLoad(t, everyKey))
	if diff := cmp.Diff(mustLoad(t, everyLiveKey), live.Get()); diff != "" {
		t.Error(diff)
	}
	if !slices.Equal(needRestart, RestartKeys()) || len(applied)+len(needRestart) != len(new(Config).settings()) {
		t.Errorf("applied %q, and left %q", applied, needRestart)
	}
	if live.Level() != slog.LevelDebug {
		t.Errorf("the log level is %v", live.Level())
	}

	changed := live.Changed()
	if applied, needRestart = live.Update(mustLoad(t, everyKey)); applied != nil || !slices.Equal(needRestart, RestartKeys()) {
		t.Errorf("the second time, it applied %q, and left %q", applied, needRestart)
	}
	select {
	case <-changed:
		t.Error("a change was announced, although nothing changed")
	default:
	}
}

func TestRemovedKeysReturnToTheirDefaults(t *testing.T) {
	live, want := NewLive(mustLoad(t, "cri_socket = '/cri'\n"+everyLiveKey)), defaults()
	want.CRISocket = "/cri"
	if _, needRestart := live.Update(defaults()); !slices.Equal(needRestart, []string{"cri_socket"}) {
		t.Errorf("a restart is needed for %q", needRestart)
	}
	if diff := cmp.Diff(want, live.Get()); diff != "" {
		t.Error(diff)
	}
}

func TestReferenceFileNamesTheRestartKeys(t *testing.T) {
	reference, err := os.ReadFile("../../packaging/config.toml")
	if want := "# " + strings.Join(RestartKeys(), ", ") + ".\n"; err != nil || !strings.Contains(string(reference), want) {
		t.Errorf("the file lacks the line %q: %v", want, err)
	}
}

func TestRunWithRestartsATaskOnlyWhenItsSettingChanges(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var got []string
		live := NewLive(Config{})
		ctx, stop := context.WithCancel(t.Context())
		go RunWith(ctx, live, func(c Config) string { return c.MetricsAddress }, func(ctx context.Context, address string) {
			if got = append(got, "start "+address); address != "" {
				<-ctx.Done()
				got = append(got, "stop "+address)
			}
		})
		for _, next := range []Config{{MetricsAddress: "a"}, {MetricsAddress: "a", LogLevel: slog.LevelWarn}, {MetricsAddress: "b"}} {
			synctest.Wait()
			live.Update(next)
		}
		synctest.Wait()
		stop()
		synctest.Wait()
		if want := []string{"start ", "start a", "stop a", "start b", "stop b"}; !slices.Equal(got, want) {
			t.Errorf("got %q, want %q", got, want)
		}
	})
}
