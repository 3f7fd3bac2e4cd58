package e2e

import (
	"errors"
	"fmt"
	"regexp"
	"slices"
	"strings"
	"time"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/gpuhotplug/gpuhotplug/test/testnode"
)

// checkNothingIsLeft runs after every scenario, before its pods are deleted.
func (s *scene) checkNothingIsLeft() {
	s.must(s.accounting())
	s.awaitPlaceholders(0)
	s.Await("the garbage collector has removed the claims of deleted slave pods", s.claimsHaveSlavePods)
	s.Await("the GPUAttachments match the ledger", s.objectsMatchLedger)
	for _, c := range s.Containers() {
		i := slices.IndexFunc(s.created, func(pod *corev1.Pod) bool { return string(pod.UID) == c.PodUID })
		if i < 0 {
			continue
		}
		// Retry, because the runtime also freezes containers briefly.
		s.Await(c.Target()+" is not frozen", func() error { return s.unlessEnded(c, s.thawed(c)) })
		if spec := s.created[i].Spec.Containers[0]; spec.SecurityContext == nil && !hasOwnGPUs(spec) {
			s.must(s.unlessEnded(c, errors.Join(s.granted(c), s.forgottenBySystemd(c))))
		}
	}
	if dev := s.nodeDev(); dev != s.stage.dev {
		s.Errorf("the node's own /dev changed from\n%s\nto\n%s", s.stage.dev, dev)
	}
}

func hasOwnGPUs(spec corev1.Container) bool {
	return !spec.Resources.Limits.Name(testnode.GPUResource, "").IsZero() || len(spec.Resources.Claims) > 0
}

// claimsHaveSlavePods returns an error if the slave pods' namespace has a ResourceClaim that no existing pod owns.
func (s *scene) claimsHaveSlavePods() error {
	// List the claims first, because a slave pod is created before its claim.
	claims, claimsErr := s.Claims(testnode.SlaveNamespace)
	pods, podsErr := s.Pods(testnode.SlaveNamespace)
	var leaked []string
	for _, claim := range claims {
		if !slices.ContainsFunc(pods, func(pod corev1.Pod) bool { return metav1.IsControlledBy(&claim, &pod) }) {
			leaked = append(leaked, claim.Name)
		}
	}
	return errors.Join(claimsErr, podsErr, equal("ResourceClaims without a slave pod", leaked, nil))
}

// unlessEnded returns err, or nil if the container has exited.
func (s *scene) unlessEnded(c testnode.Container, err error) error {
	if !s.Alive(c.PID) {
		return nil
	}
	return err
}

// forgottenBySystemd returns an error if the next daemon-reload would grant the container a GPU.
func (s *scene) forgottenBySystemd(c testnode.Container) error {
	if s.Driver != "systemd" {
		return nil
	}
	list := s.Exec("systemctl", "show", "--property", "DeviceAllow", scopeOf(c))
	// Before version 1.18, crun does not pass device rules to systemd.
	if s.OCI == "crun" && list == "" {
		return nil
	}
	if !strings.Contains(list, "/dev/char/1:3 ") || strings.Contains(list, "/dev/char/195:") {
		return fmt.Errorf("want /dev/null and no GPU in the scope of %s, got:\n%s", c.Target(), list)
	}
	return nil
}

func (s *scene) nodeDev() string { return s.Sh(`stat --format '%n %F %t:%T %a %u' /dev/nvidia*`) }

// removePods deletes the scenario's pods, which also frees the GPUs that a failed scenario has left attached.
func (s *scene) removePods() {
	// The newest pod goes first, so that a pending pod does not start on the GPUs of an older one.
	for _, pod := range slices.Backward(s.created) {
		s.DiscardPod(pod.Namespace, pod.Name)
	}
	s.Await("the scenario's pods have no GPU", func() error {
		allocations, err := s.Allocations()
		for uuid := range allocations {
			if r := s.stage.resident; r == nil || uuid != r.attachment.GPU.UUID {
				return fmt.Errorf("%v still has %s", allocations[uuid], uuid)
			}
		}
		return errors.Join(err, s.accounting(), s.claimsHaveSlavePods())
	})
}

func (s *scene) checkResident() {
	if r := s.stage.resident; r != nil {
		s.wantAlive(r.holder)
		s.wantAccess(r.Container, r.attachment)
	}
}

func (s *scene) checkJournal() {
	from := s.stage.journalRead
	s.stage.journalRead = time.Now()
	if journal := s.Journal(from); regexp.MustCompile(`panic|DATA RACE|fatal error|code=dumped`).MatchString(journal) {
		s.Errorf("the daemon crashed or raced:\n%s", journal)
	}
}
