// Package e2e tests the installed deb on throw-away nodes. This file says which scenario runs on which node.
package e2e

import (
	"slices"
	"testing"

	"github.com/gpuhotplug/gpuhotplug/test/testnode"
)

// onEveryNode is what the cgroup driver can change.
func onEveryNode() []scenario {
	return []scenario{
		attachOpensExactlyTheNamedGPUs,
		detachClosesEveryWayIn,
		ownGPUIsKept,
		controlNodesComeFirstAndGoLast,
		accessSurvivesDaemonReload,
		privilegedContainerGetsAWarning,
	}
}

// onBothVersions is what the cgroup version can change, and the rest of the main job.
func onBothVersions() []scenario {
	return []scenario{
		everyGPUComesAndGoesTwentyTimes,
		shortageNamesWhoHasTheRest,
		failurePartWayUndoesEverything,
		quotaDoesNotStandInTheWay,
		eachMistakeHasItsKind,

		killDuringAttach,
		killDuringDetach,
		killDuringGracePeriod,
		recoveryOfUnforcedDetachKillsNothing,
		stoppedDaemonLeavesWorkloadsAlone,
		restartedContainerGetsItsGPUsBack,
		deletedPodFreesItsGPUs,
		evictedSlavePodReclaimsTheGPU,
		forceDeletedSlavePodIsReplaced,
		unreservedGPUIsRevokedButHoldersLive,
		holdersEndOnceARivalHasTheGPU,
		accessSurvivesRuntimeRestart,
		lostNodeAndGrantAreRepaired,
		badLedgerIsRebuilt,

		busyGPUListsItsHolders,
		forceEndsOnlyHoldersOfThatGPU,
		forceKillsAfterTheGracePeriod,
		hidingHoldersAreFound,
		holderInASidecarKeepsTheReservation,
		holderThatIsPID1IsWarnedOf,

		failedCleanUpKeepsNoGPU,
		reusedPIDIsNotTheContainer,
	}
}

func TestV2Cgroupfs(t *testing.T) {
	plan{
		flavour:     testnode.Flavour{Cgroup: "v2", Driver: "cgroupfs"},
		beforeSetup: daemonWaitsForSetup,
		shared:      onEveryNode(),
	}.run(t)
}

func TestV1Cgroupfs(t *testing.T) {
	plan{flavour: testnode.Flavour{Cgroup: "v1", Driver: "cgroupfs"}, shared: onEveryNode()}.run(t)
}

// The longest tests come last, since Go starts parallel tests roughly from the end.

// The faults that the cgroup version does not change. They have a node of their own so that no test is left running alone.
func TestFaults(t *testing.T) {
	plan{
		flavour: testnode.Flavour{Cgroup: "v2", Driver: "systemd"},
		shared: []scenario{
			obstacleInDevFailsCleanly,
			swappingDuringTheCallReachesNothingOutside,
			fullOrReadOnlyDevFailsCleanly,

			killWhileWaitingForTheScheduler,
			finishedPodFreesItsGPUs,
			podOfTheSameNameInheritsNothing,
			terminatingPodKeepsItsGPUs,
			failedSlavePodIsReplaced,
			newerLedgerIsRefusedUntouched,
			fullDiskChangesNothing,
			oneOfTwoRacingRequestsWins,
			requestRacesAnOrdinaryPod,
			abandonedRequestHappensOnce,
			retryHappensOnceAcrossARestart,

			accessSurvivesDevicePluginRestart,
			apiServerHangs,
			kubeletHangs,
			runtimeHangs,
			runtimeIsDown,
			apiServerIsDown,
		},
		alone: []scenario{
			detachAllEmptiesTheNode,
			driverUpgradeEvictsOnlySlavePods,
			drainNeedsNoForce,
			rebootReleasesEverything,
		},
	}.run(t)
}

func TestV2Systemd(t *testing.T) {
	plan{
		flavour: testnode.Flavour{Cgroup: "v2", Driver: "systemd"},
		shared: slices.Concat(onEveryNode(), onBothVersions(), []scenario{
			gangLeavesAsAWhole,
			detachTakesEveryKindOfSelector,
			annotationNamesTheDefaultContainer,
			tablesShowWhoHasWhat,
			statusAndVersionNameThePackage,
			adminKubeconfigIsRefused,
			upgradeLeavesWorkloadsAlone,
			secondDaemonExits,
			socketAnswersBadLinesAndGoesOn,
			processNamesAreEscaped,
			slavePodStaysForMinutes,
		}),
	}.run(t)
}

// The node's cgroup v2 has no controllers, so a kubelet restart, a resize, memory pressure and a shutdown are staged here.
func TestV1Systemd(t *testing.T) {
	plan{
		flavour:      testnode.Flavour{Cgroup: "v1", Driver: "systemd"},
		raceDetector: true,
		shared: slices.Concat(onEveryNode(), onBothVersions(), []scenario{
			killWhileTheContainerIsFrozen,
			holderThatWillNotDieKeepsTheReservation,
			oneOfTwoRacingRequestsWins,
			accessSurvivesResize,
			accessSurvivesKubeletRestart,
			kubeletIsDown,
			slavePodStaysForMinutes,
		}),
		alone: []scenario{
			memoryPressureEvictsTheTargetFirst,
			shutdownLeavesTheTargetItsGracePeriod,
			rebootReleasesEverything,
		},
	}.run(t)
}
