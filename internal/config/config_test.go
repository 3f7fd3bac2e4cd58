package config

import (
	"errors"
	"io"
	"log/slog"
	"os"
	"path/filepath"
	"regexp"
	"strings"
	"testing"

	"github.com/google/go-cmp/cmp"
	"github.com/google/go-cmp/cmp/cmpopts"
	"k8s.io/apimachinery/pkg/api/resource"

	"github.com/gpuhotplug/gpuhotplug/internal/nvidia/driverfiles"
)

func TestMain(m *testing.M) {
	_ = os.Unsetenv("GPUHOTPLUG_SOCKET")
	m.Run()
}

// loadText loads with text as the default file.
func loadText(t *testing.T, text string, args ...string) (Config, error) {
	t.Helper()
	file := filepath.Join(t.TempDir(), "config.toml")
	if err := os.WriteFile(file, []byte(text), 0o600); err != nil {
		t.Fatal(err)
	}
	return load(args, io.Discard, file)
}

func wantConfig(t *testing.T, want Config, text string, args ...string) {
	t.Helper()
	got, err := loadText(t, text, args...)
	if err != nil {
		t.Fatal(err)
	}
	if diff := cmp.Diff(want, got, cmpopts.IgnoreFields(Config{}, "File")); diff != "" {
		t.Error(diff)
	}
}

func TestReferenceFileShowsEveryDefault(t *testing.T) {
	reference, err := os.ReadFile("../../packaging/config.toml")
	if err != nil {
		t.Fatal(err)
	}
	wantConfig(t, defaults(), string(reference))
	commented := regexp.MustCompile(`(?m)^#(\w+ = )`)
	wantConfig(t, defaults(), commented.ReplaceAllString(string(reference), "$1"))
	if got, want := len(commented.FindAll(reference, -1)), len(new(Config).settings()); got != want {
		t.Errorf("the file shows %d settings of %d", got, want)
	}
}

func TestEverySettingByFileAndByFlag(t *testing.T) {
	want := Config{
		Socket: "/s", StateDir: "/state", Kubeconfig: "/k", CRISocket: "/cri", KubeletDir: "/kubelet",
		DockerSocket: "/docker", NVMLLibrary: "/nvml.so", DriverFiles: driverfiles.Compute | driverfiles.Video,
		DriverCapabilities: driverfiles.Compute | driverfiles.Graphics,
		LogLevel:           slog.LevelDebug, SlavePod: SlavePod{CPU: resource.MustParse("100m"), Memory: resource.MustParse("64Mi"), SchedulerName: "volcano", Image: "pause:3", Priority: PriorityFixed},
		SelfService: selfServiceDefaults(), OnDemand: onDemandDefaults(),
	}
	const top = `socket = "unix:///s"
state_dir = "/state/"
kubeconfig = '/k'
cri_socket = "unix:///cri"
kubelet_dir = "/kubelet"
docker_socket = "unix:///docker"
nvml_library = "/nvml.so"
driver_files = "compute, video"
driver_capabilities = "graphics"
log_level = "DEBUG"
`
	const table = "[slave_pod]\ncpu = \"100m\"\nmemory = \"64Mi\"\nscheduler_name = \"volcano\"\nimage = \"pause:3\"\n"
	wantConfig(t, want, top+table)
	wantConfig(t, want, "\ufeff"+strings.ReplaceAll(top+table, "\n", "\r\n"))
	wantConfig(t, want, top+`slave_pod = {cpu = 0.1, memory = 67108864, scheduler_name = "volcano", image = "pause:3"}`)
	wantConfig(t, want, top+"slave_pod.cpu = \"0.1\"\nslave_pod.memory = '0.0625Gi'\nslave_pod.scheduler_name = 'volcano'\nslave_pod.image = \"pause:3\"")
	wantConfig(t, want, "", strings.Fields(`--socket /s --state-dir /state --kubeconfig /k --cri-socket unix:///cri
		--docker-socket /docker --nvml-library /nvml.so --driver-files video --driver-capabilities graphics --kubelet-dir /kubelet --log-level debug --slave-pod-cpu 100m --slave-pod-image pause:3
		--slave-pod-memory 64Mi --slave-pod-scheduler-name volcano`)...)
}

func TestNumbersNeedNoQuotes(t *testing.T) {
	want := defaults()
	want.MetricsAddress, want.SelfService.MaxTTL = "127.0.0.1:9479", 0
	wantConfig(t, want, "metrics_address = 9479\nself_service.max_ttl = 0")
}

func TestABadFileDoesNotKeepAContainerFrozen(t *testing.T) {
	const text = "socket = '/s'\nlog_lvl = 'warn'"
	want := defaults()
	want.Socket, want.Thaw = "/s", true
	wantConfig(t, want, text, "--thaw")
	if _, err := loadText(t, text, "--thaw", "--check-config"); err == nil {
		t.Error("the file passes the check")
	}
}

func TestLaterSourcesWin(t *testing.T) {
	want := defaults()
	t.Setenv("GPUHOTPLUG_SOCKET", "/env")
	want.Socket = "/env"
	wantConfig(t, want, `socket = "/file"`)
	want.Socket = "/flag"
	wantConfig(t, want, `socket = "/file"`, "--socket", "/flag")
	wantConfig(t, want, `cri_socket = "/file"`, "--socket", "/flag", "--cri-socket=")
}

func TestBadFileNamesTheLineAndTheFix(t *testing.T) {
	for text, want := range map[string]string{
		"\n\nsokcet = '/s'":                         `:3: unknown key "sokcet": the nearest valid key is "socket"`,
		"Socket = '/s'":                             `:1: unknown key "Socket": the nearest valid key is "socket"`,
		"cri-socket = '/s'":                         `:1: unknown key "cri-socket": the nearest valid key is "cri_socket"`,
		"cpu = '50m'":                               `:1: unknown key "cpu": the nearest valid key is "cpu", under [slave_pod]`,
		"[self-service]":                            `:1: unknown table "self-service": the nearest valid table is [self_service]`,
		"OnDemand = {wait = '1h'}":                  `:1: unknown key "OnDemand": the nearest valid table is [on_demand]`,
		"[socket]":                                  `:1: unknown table "socket": the nearest valid key is "socket"`,
		"[slave_pod]\nlog_level = 'info'":           `:2: unknown key "slave_pod.log_level": the nearest valid key is "log_level", above the first table`,
		"[slavepod]":                                `:1: unknown table "slavepod": the nearest valid table is [slave_pod]`,
		"[[slave_pod]]":                             `:1: unknown table`,
		"\nlog_level = 'loud'":                      `:2: log_level: "loud" is not a log level`,
		"log_level = 4":                             `:1: log_level: "4" is not a log level`,
		"log_level = true":                          `:1: log_level: the value must be a string in quotes, such as "info"`,
		"self_service.max_ttl = 24":                 `:1: self_service.max_ttl: "24" is not a duration`,
		"state_dir = 'state'":                       `:1: state_dir: "state" is not an absolute path`,
		"socket = ''":                               `:1: socket: "" is not an absolute path`,
		"socket = '/s '":                            `:1: socket: "/s " has a control character or ends in a space`,
		"slave_pod.image = 'a b'":                   `:1: slave_pod.image: "a b" is not an image's name`,
		"slave_pod.scheduler_name = 'My Scheduler'": `:1: slave_pod.scheduler_name: "My Scheduler" is not a scheduler's name`,
		"slave_pod.device_class = 'Large GPUs'":     `:1: slave_pod.device_class: "Large GPUs" is not the name of a DeviceClass`,
		"slave_pod.device_class = '*'":              `:1: slave_pod.device_class: "*" is not the name of a DeviceClass`,
		"\nsocket = /s":                             ":2: socket: toml:",
		"socket = '/a'\nsocket = '/b'":              ":2: socket: toml:",
		"\xff\xfes\x00":                             ": UTF-16",
		strings.Repeat("\n", maxFile+1):             ": larger than the limit",
	} {
		if _, err := loadText(t, text); err == nil || !strings.Contains(err.Error(), "config.toml"+want) {
			t.Errorf("%.40q: got %v, want %s", text, err, want)
		}
	}
}

func TestSlavePodCPUMustBeBelowOneCore(t *testing.T) {
	for _, text := range []string{"", "0", "0m", "-1m", "1", "1000m", "0.9999", "50", "50M", "1.2.3", "1e-999999999"} {
		if _, err := loadText(t, "", "--slave-pod-cpu="+text); err == nil || !strings.HasPrefix(err.Error(), "--slave-pod-cpu: ") {
			t.Errorf("%q: got %v", text, err)
		}
	}
}

func TestSlavePodMemoryMustBeEnoughToStartAPod(t *testing.T) {
	for _, text := range []string{"", "32", "32m", "32MB", "32 Mi", "15Mi", "17Gi", "999999999999Gi", "-32Mi", "1.2.3Mi", "1e999999999"} {
		if _, err := loadText(t, "", "--slave-pod-memory="+text); err == nil || !strings.HasPrefix(err.Error(), "--slave-pod-memory: ") {
			t.Errorf("%q: got %v", text, err)
		}
	}
}

func TestOnlyTheDefaultFileMayBeMissing(t *testing.T) {
	missing := filepath.Join(t.TempDir(), "config.toml")
	if got, err := load(nil, io.Discard, missing); err != nil || !cmp.Equal(got, defaults()) {
		t.Errorf("got %+v, %v", got, err)
	}
	if _, err := load([]string{"--config", missing}, io.Discard, missing); !errors.Is(err, os.ErrNotExist) {
		t.Errorf("got %v", err)
	}
}

func TestCommandLine(t *testing.T) {
	var usage strings.Builder
	if _, err := Load([]string{"--help"}, &usage); !errors.Is(err, ErrHelp) || !strings.Contains(usage.String(), "--cri-socket") {
		t.Errorf("got %v and %q", err, &usage)
	}
	if got, err := loadText(t, "broken", "--version"); err != nil || !got.Version {
		t.Errorf("--version with a broken file: got %+v, %v", got, err)
	}
	if got, err := loadText(t, "", "--thaw", "--check-config"); err != nil || !got.Thaw || !got.CheckConfig {
		t.Errorf("got %+v, %v", got, err)
	}
	for _, arg := range []string{"--bogus", "attach"} {
		if _, err := loadText(t, "", arg); err == nil || !strings.Contains(err.Error(), arg) {
			t.Errorf("%s: got %v", arg, err)
		}
	}
}
