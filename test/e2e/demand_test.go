package e2e

import (
	"testing"

	"github.com/gpuhotplug/gpuhotplug/test/testnode"
)

func TestDemand(t *testing.T) {
	plan{
		flavour: testnode.Flavour{Cgroup: "v2", Driver: "systemd"},
		shared: []scenario{
			leaseWarnsAndThenEndsItsHolders,
			leaseGoesByUptimeAcrossRestarts,
			idleGPUReturnsOnceUnheld,
			computePolicySparesWorkElsewhere,
			queueServesInOrderAcrossARestart,
			waitersLeaveTheQueue,
			scaleTakesUnheldGPUsFirst,
			moveKeepsTheGPUFromAPendingPod,
			killDuringMove,
		},
		alone: []scenario{cordonPausesTheQueue},
	}.run(t)
}
