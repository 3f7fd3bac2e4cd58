package reserve

import (
	"maps"
	"os"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/google/go-cmp/cmp"
	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/util/validation"
	"k8s.io/apimachinery/pkg/util/yaml"

	"github.com/gpuhotplug/gpuhotplug/api"
	"github.com/gpuhotplug/gpuhotplug/internal/kube"
	"github.com/gpuhotplug/gpuhotplug/internal/target"
)

var gangSpec = Spec{
	Target: spec.Target, Grace: spec.Grace, Gang: "g1",
	Terms: target.Terms{Annotated: true, TTL: api.Duration(2 * time.Hour), Idle: api.Duration(15 * time.Minute), IdlePolicy: api.IdleCompute},
}

func readPod(t *testing.T, file string) *corev1.Pod {
	t.Helper()
	text, err := os.ReadFile(file)
	must(t, err)
	var pod corev1.Pod
	must(t, yaml.UnmarshalStrict(text, &pod))
	return &pod
}

func TestTheManifestMatchesTheGoldenFile(t *testing.T) {
	recorded := readPod(t, "testdata/slave.yaml")
	made := manifest(gangSpec, 2, &newCluster(t).node, "pause", defaultOptions)
	made.Name = recorded.Name
	if diff := cmp.Diff(recorded, made); diff != "" {
		t.Errorf("the slave pod (-recorded +made):\n%s", diff)
	}
}

func TestTheSlavePodsOfEveryReleaseAreUnderstood(t *testing.T) {
	for _, file := range []string{"testdata/slave.yaml", "testdata/slave-released.yaml"} {
		pod := readPod(t, file)
		want := Slave{
			Name: pod.Name, Node: "gpu-7", NodeUID: "node-uid", Target: spec.Target, Gang: "g1", Terms: gangSpec.Terms, Resource: Resource,
			GPUs: 2, Grace: spec.Grace + extraGrace, PriorityClass: kube.PriorityClass,
		}
		if got := describe(pod, Slave{}, time.Now()); got != want {
			t.Errorf("%s reads as %+v, want %+v", file, got, want)
		}
	}
}

// Cilium leaves keys that start with "annotation" out of an identity.
func TestTheSlavePodsOfANodeShareOneCiliumIdentity(t *testing.T) {
	labels := metadata(gangSpec, &newCluster(t).node, defaultOptions).Labels
	maps.DeleteFunc(labels, func(key, _ string) bool { return strings.HasPrefix(key, "annotation") })
	if want := map[string]string{"gpuhotplug.io/node": "gpu-7"}; !maps.Equal(labels, want) {
		t.Errorf("the identity has the labels %v, want %v", labels, want)
	}
}

func TestALongNodeNameKeepsItsReleasedLabel(t *testing.T) {
	if got, want := kube.LabelValue(strings.Repeat("a", 64)), strings.Repeat("a", 46)+"-ffe054fe7ae0cb6d"; got != want {
		t.Errorf("got %s, want %s", got, want)
	}
}

func FuzzNames(f *testing.F) {
	for _, seed := range []string{"a", "a.b", strings.Repeat("a", 39) + ".b", strings.Repeat("a", 45) + "." + strings.Repeat("b", 207)} {
		f.Add(seed)
	}
	f.Fuzz(func(t *testing.T, name string) {
		if len(validation.IsDNS1123Subdomain(name)) > 0 {
			return
		}
		if problems := slices.Concat(validation.IsDNS1123Label(slaveName(name)), validation.IsValidLabelValue(kube.LabelValue(name))); len(problems) > 0 {
			t.Fatalf("%q: %v", name, problems)
		}
		if first := slaveName(name); slaveName(name) == first || kube.LabelValue(name) == kube.LabelValue(name+"a") {
			t.Fatalf("%q: a name or a label is not unique", name)
		}
	})
}
