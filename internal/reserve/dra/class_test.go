package dra

import (
	"testing"

	resourcev1 "k8s.io/api/resource/v1"

	"github.com/gpuhotplug/gpuhotplug/api"
	"github.com/gpuhotplug/gpuhotplug/internal/kube"
	"github.com/gpuhotplug/gpuhotplug/internal/testenv"
)

func TestWhichClassesCanBeUsed(t *testing.T) {
	const mps = `{"kind": "GpuConfig", "sharing": {"strategy": "MPS"}}`
	for name, tc := range map[string]struct{ driver, parameters, refusal string }{
		"no sharing":           {kube.DRADriver, `{"kind": "GpuConfig"}`, ""},
		"time slices":          {kube.DRADriver, `{"kind": "GpuConfig", "sharing": {"strategy": "TimeSlicing"}}`, ""},
		"another driver's MPS": {"nic.example.com", mps, ""},
		"MPS":                  {kube.DRADriver, mps, `through "MPS"`},
		"MPS on MIG":           {kube.DRADriver, `{"kind": "MigDeviceConfig", "sharing": {"strategy": "MPS"}}`, `through "MPS"`},
		"an unknown strategy":  {kube.DRADriver, `{"sharing": {"strategy": "Other"}}`, `through "Other"`},
		"passthrough":          {kube.DRADriver, `{"kind": "VfioDeviceConfig"}`, "virtual machines"},
	} {
		t.Run(name, func(t *testing.T) {
			node, server := newNode(t)
			var class resourcev1.DeviceClass
			class.Spec.Config = make([]resourcev1.DeviceClassConfiguration, 2)
			class.Spec.Config[1].Opaque = &resourcev1.OpaqueDeviceConfiguration{Driver: tc.driver}
			class.Spec.Config[1].Opaque.Parameters.Raw = []byte(tc.parameters)
			server.put("deviceclasses/c", class)
			if err := node.CheckClass(t.Context(), "c"); tc.refusal == "" {
				must(t, err)
			} else {
				testenv.WantError(t, err, api.ErrUnsupported, tc.refusal)
			}
		})
	}
}

func TestAClassThatCannotBeReadIsRefused(t *testing.T) {
	node, server := newNode(t)
	testenv.WantError(t, node.CheckClass(t.Context(), "c"), api.ErrNotFound, `no DeviceClass "c"`)
	server.put("deviceclasses/c", forbidden)
	testenv.WantError(t, node.CheckClass(t.Context(), "c"), api.ErrDenied, "get DeviceClass c")
}
