package helm

import (
	"os"
	"os/exec"
	"regexp"
	"strings"
	"testing"

	corev1 "k8s.io/api/core/v1"

	"github.com/gpuhotplug/gpuhotplug/internal/kube"
	"github.com/gpuhotplug/gpuhotplug/internal/testenv"
)

func read(t *testing.T, name string) string {
	t.Helper()
	text, err := os.ReadFile(name)
	testenv.Must(t, err)
	return string(text)
}

func TestTheDashboardIsAnOptionalConfigMapForGrafanasSidecar(t *testing.T) {
	const name = "ConfigMap/gpuhotplug-dashboard"
	for _, values := range []string{"", "grafanaDashboard: null"} {
		if render(t, values)[name] != nil {
			t.Errorf("the values %q give a dashboard", values)
		}
	}
	got := typed[corev1.ConfigMap](t, render(t, "grafanaDashboard: {enabled: true}")[name])
	if got.Namespace != kube.SystemNamespace || got.Labels["grafana_dashboard"] != "1" {
		t.Errorf("got %+v", got.ObjectMeta)
	}
	if got.Data["gpuhotplug.json"] != read(t, "gpuhotplug/files/dashboard.json") {
		t.Errorf("the dashboard differs from its file: %s", got.Data)
	}
	got = typed[corev1.ConfigMap](t, render(t, "grafanaDashboard: {enabled: true, namespace: grafana, labels: {a: b}, annotations: {folder: GPUs}}")[name])
	if got.Namespace != "grafana" || got.Labels["a"] != "b" || got.Annotations["folder"] != "GPUs" {
		t.Errorf("got %+v", got.ObjectMeta)
	}
}

// test/e2e causes most of the alerts on a node, but cannot wait for as long as they take to fire.
func TestEveryRuleFiresOnTimeAndOnlyForItsCause(t *testing.T) {
	const cases = "testdata/rules_test.yaml"
	for _, rule := range regexp.MustCompile(`- (?:alert|record): (\S+)`).FindAllStringSubmatch(read(t, "gpuhotplug/files/rules.yaml"), -1) {
		if !strings.Contains(read(t, cases), rule[1]) {
			t.Errorf("%s has no case for %s", cases, rule[1])
		}
	}
	dir, err := exec.Command("bash", "-c", ". ../../test/node/lib/common.sh && part_dir prometheus").Output()
	testenv.Must(t, err)
	promtool := strings.TrimSpace(string(dir)) + "/usr/bin/promtool"
	if _, err := os.Stat(promtool); err != nil {
		testenv.Skip(t, "needs promtool: run `test/node/install --all`, which installs it")
	}
	if out, err := exec.Command(promtool, "test", "rules", cases).CombinedOutput(); err != nil {
		t.Errorf("%v: %s", err, out)
	}
}
