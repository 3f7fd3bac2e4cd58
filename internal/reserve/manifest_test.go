package reserve

import (
	"os"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/google/go-cmp/cmp"
	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/resource"
	"k8s.io/apimachinery/pkg/util/validation"
	"k8s.io/apimachinery/pkg/util/yaml"

	"github.com/gpuhotplug/gpuhotplug/api"
	"github.com/gpuhotplug/gpuhotplug/internal/target"
)

func TestTheReleasedSlavePodIsMadeAndUnderstood(t *testing.T) {
	text, err := os.ReadFile("testdata/slave.yaml")
	must(t, err)
	var released corev1.Pod
	must(t, yaml.UnmarshalStrict(text, &released))
	gang := claim
	gang.Gang = "g1"
	gang.Terms = target.Terms{Annotated: true, TTL: api.Duration(2 * time.Hour), Idle: api.Duration(15 * time.Minute), IdlePolicy: api.IdleCompute}
	made := manifest(gang, 2, &newCluster(t).node, "pause", resource.MustParse("50m"))
	made.Name = released.Name
	if diff := cmp.Diff(&released, made); diff != "" {
		t.Errorf("the slave pod (-released +made):\n%s", diff)
	}
	if got, want := describe(&released, Slave{}, time.Now()), (Slave{Name: released.Name, Node: "gpu-7", Target: claim.Target, Gang: "g1", Terms: gang.Terms, Resource: Resource}); got != want {
		t.Errorf("it reads as %+v, want %+v", got, want)
	}
}

func TestALongNodeNameKeepsItsReleasedLabel(t *testing.T) {
	if got, want := labelValue(strings.Repeat("a", 64)), strings.Repeat("a", 46)+"-ffe054fe7ae0cb6d"; got != want {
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
		if faults := slices.Concat(validation.IsDNS1123Label(slaveName(name)), validation.IsValidLabelValue(labelValue(name))); len(faults) > 0 {
			t.Fatalf("%q: %v", name, faults)
		}
		if first := slaveName(name); slaveName(name) == first || labelValue(name) == labelValue(name+"a") {
			t.Fatalf("%q: a name or a label is not unique", name)
		}
	})
}
