package e2e

import (
	"testing"

	"github.com/gpuhotplug/gpuhotplug/test/testnode"
)

// This file runs the scenarios of the device plugin's nodes on nodes with DRA, where the same promises hold.

func TestDRA(t *testing.T) {
	plan{
		flavour: testnode.Flavour{Cgroup: "v2", Allocator: testnode.DRA},
		shared: []scenario{
			doctorPassesAHealthyNode,
			attachOpensExactlyTheNamedGPUs,
			detachRevokesAllAccess,
			ownGPUIsKept,
			gangIsDetachedAsAWhole,
			shortageErrorNamesTheOtherOwners,
			partialFailureIsRolledBack,
			requestRacesAnOrdinaryPod,
			scaleDetachesUnusedGPUsFirst,
			moveKeepsTheGPUFromAPendingPod,

			evictedSlavePodReclaimsTheGPU,
			forceDeletedSlavePodIsReplaced,
			failedSlavePodIsReplaced,
			unreservedGPUIsRevokedButHoldersSurvive,
			holdersAreKilledOnceAnotherPodHasTheGPU,

			killDuringAttach,
			killDuringDetach,
			killWhileWaitingForTheScheduler,
			badLedgerIsRebuilt,
			restartedContainerGetsItsGPUsBack,
			deletedPodFreesItsGPUs,
		},
		alone: []scenario{
			attachTakesTheNamedGPUs,
			dryRunChangesNothing,
			driverUpgradeEvictsOnlySlavePods,
			drainNeedsNoForce,
		},
	}.run(t)
}

// TestDRATenants uses cgroup v1, because the test node's kubelet cannot be restarted on cgroup v2.
func TestDRATenants(t *testing.T) {
	plan{
		flavour: testnode.Flavour{Cgroup: "v1", Allocator: testnode.DRA},
		shared: []scenario{
			expiringLeaseWarnsAndThenKillsHolders,
			queueServesInOrderAcrossARestart,
			waitersLeaveTheQueue,
			waitingRequestBeatsAPendingPod,
			detachedGPUGoesToTheWaitingRequest,

			firstCUDACallGetsAGPUUntilItIsUnused,
			waitingProgramGetsTheNextUnusedGPU,

			annotationScalesBesideAnOperator,
			largeAnnotationRequestStopsBlockingTheQueue,
			pluginAttachesRenewsAndDetaches,
			pluginWaitsAndIsInterrupted,

			// These come late, because a quota works only some time after the CRD is installed.
			objectsShowWhoHasAndWaitsForWhat,
			quotaCapsEveryWayOfAsking,

			accessSurvivesKubeletRestart,
		},
		alone: []scenario{
			cordonPausesTheQueue,
			rebootReleasesEverything,
			annotationIsServedAgainAfterAReboot,
		},
	}.run(t)
}
