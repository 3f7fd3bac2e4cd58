package e2e

import (
	"encoding/json"
	"fmt"
	"slices"
	"strings"
	"testing"

	"github.com/gpuhotplug/gpuhotplug/api"
	"github.com/gpuhotplug/gpuhotplug/test/testnode"
)

func TestDoctor(t *testing.T) {
	plan{
		flavour: testnode.Flavour{Cgroup: "v2", Driver: "systemd"},
		shared: []scenario{
			doctorPassesASoundNode,
			doctorWorksWithoutTheDaemon,
			doctorNamesABrokenDriver,
			doctorChecksAPod,
			doctorNamesTrespassers,
			attachWarnsOfAGPUInUse,
			doctorNamesAQuota,
			doctorNamesAWebhook,
			doctorNamesWhatSetupMade,
			doctorAnswersWhilePartsHang,
		},
		alone: []scenario{
			doctorNamesALeftoverGrant,
			doctorNamesWrongSockets,
			doctorNamesTheCredential,
			doctorNamesWhatSelfServiceLacks,
			doctorNamesTheDevicePlugin,
			doctorNamesAMissingNamespace,
			doctorNamesALackOfCPU,
			doctorNamesALackOfPodSlots,
		},
	}.run(t)
}

// diagnosis is what doctor printed.
type diagnosis []api.Check

// doctor also checks what holds for every answer: its exit status, and a remedy for all that is not ok.
func (s *scene) doctor(args ...string) diagnosis {
	s.Helper()
	answer := s.Ctl(append([]string{"doctor"}, args...)...)
	var result api.DoctorResult
	if err := json.Unmarshal([]byte(answer.Stdout), &result); err != nil || len(result.Checks) == 0 {
		s.Fatalf("doctor: %v", answer)
	}
	exit := 0
	for _, c := range result.Checks {
		if c.Status == api.CheckFail {
			exit = 1
		}
		if c.Message == "" || (c.Remedy == "") != (c.Status == api.CheckOK) {
			s.Errorf("doctor says %+v", c)
		}
	}
	if answer.Exit != exit {
		s.Errorf("want exit %d, got %v", exit, answer)
	}
	return result.Checks
}

// has fails unless a check has this status, and each phrase in its message or remedy.
func (d diagnosis) has(name string, status api.CheckStatus, phrases ...string) error {
	for _, c := range d {
		lacks := func(phrase string) bool { return !strings.Contains(c.Message+"\n"+c.Remedy, phrase) }
		if c.Name == name && c.Status == status && !slices.ContainsFunc(phrases, lacks) {
			return nil
		}
	}
	return fmt.Errorf("want %s to be %s with %q, got:%v", name, status, phrases, d)
}

// blames fails unless exactly these checks fail.
func (d diagnosis) blames(names ...string) error {
	var failed []string
	for _, c := range d {
		if c.Status == api.CheckFail {
			failed = append(failed, c.Name)
		}
	}
	if err := equal("failed checks", failed, names); err != nil {
		return fmt.Errorf("%w, in:%v", err, d)
	}
	return nil
}

func (d diagnosis) String() (text string) {
	for _, c := range d {
		text += fmt.Sprintf("\n%s %s: %s [%s]", c.Status, c.Name, c.Message, c.Remedy)
	}
	return text
}

// awaitFinding waits until doctor has the finding, and blames nothing else.
func (s *scene) awaitFinding(name string, status api.CheckStatus, phrases ...string) (d diagnosis) {
	s.Helper()
	s.Await("doctor names "+name, func() error {
		if d = s.doctor(); d.has(name, status, phrases...) != nil {
			return d.has(name, status, phrases...)
		}
		if status == api.CheckFail {
			return d.blames(name)
		}
		return d.blames()
	})
	s.Log(slices.DeleteFunc(slices.Clone(d), func(c api.Check) bool { return c.Name != name }))
	return d
}

func (s *scene) awaitSound() (d diagnosis) {
	s.Helper()
	s.Await("doctor finds nothing", func() error {
		if d = s.doctor(); slices.ContainsFunc(d, func(c api.Check) bool { return c.Status != api.CheckOK }) {
			return fmt.Errorf("%v", d)
		}
		return nil
	})
	return d
}
