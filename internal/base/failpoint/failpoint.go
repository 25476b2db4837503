// Package failpoint lets a test kill the process between two steps of a change.
// It does nothing unless the environment names a step.
package failpoint

import (
	"os"

	"golang.org/x/sys/unix"
)

// Variable is the environment variable that names the Point to die at.
const Variable = "BERTH_FAILPOINT"

// Point is a moment just after a step.
type Point string

// The points.
const (
	AdoptFenced   Point = "adopt-fenced"
	AdoptStarted  Point = "adopt-started"
	AdoptVerified Point = "adopt-verified"
	AdoptReserved Point = "adopt-reserved"
	AdoptDeleted  Point = "adopt-deleted"
	AdoptReplaced Point = "adopt-replaced"

	CreateReserved  Point = "create-reserved"
	CreateOpened    Point = "create-opened"
	CreateFormatted Point = "create-formatted"
	CreateAllocated Point = "create-allocated"
	CreateLabelled  Point = "create-labelled"
	CreateMade      Point = "create-made"
	CreateCommitted Point = "create-committed"
	CopyFrozen      Point = "copy-frozen"
	CopyCaptured    Point = "copy-captured"
	CopyThawed      Point = "copy-thawed"
	MoveOpened      Point = "move-opened"
	MoveCaughtUp    Point = "move-caught-up"
	MoveSealed      Point = "move-sealed"
	MoveLabelled    Point = "move-labelled"
	MoveWritten     Point = "move-written"
	MoveReceived    Point = "move-received"
	MoveSent        Point = "move-sent"
	MoveSwitching   Point = "move-switching"
	MoveRetired     Point = "move-retired"
	MoveActivated   Point = "move-activated"
	MoveSwitched    Point = "move-switched"
	MoveVerified    Point = "move-verified"
	GrowRecorded    Point = "grow-recorded"
	GrowAllocated   Point = "grow-allocated"
	GrowExtended    Point = "grow-extended"
	GrowMade        Point = "grow-made"
	GrowCommitted   Point = "grow-committed"
	StageEncrypted  Point = "stage-encrypted"
	StageFormatted  Point = "stage-formatted"
	StageSealed     Point = "stage-sealed"
	StageRenewed    Point = "stage-renewed"
	StageMounted    Point = "stage-mounted"
	StageFilled     Point = "stage-filled"
	RebindRecorded  Point = "rebind-recorded"
	RebindLabelled  Point = "rebind-labelled"
	DeleteRecorded  Point = "delete-recorded"
	DeleteUnlinked  Point = "delete-unlinked"
	DeleteErased    Point = "delete-erased"
	JoinRecorded    Point = "join-recorded"
	JoinMade        Point = "join-made"
	DrainRecorded   Point = "drain-recorded"
	DrainMoved      Point = "drain-moved"
	DrainEmptied    Point = "drain-emptied"
	DrainReleased   Point = "drain-released"
	WipeRecorded    Point = "wipe-recorded"
	WipeAdvanced    Point = "wipe-advanced"
	WipeZeroed      Point = "wipe-zeroed"
	WipeCommitted   Point = "wipe-committed"

	MovePlanned     Point = "move-planned"
	MoveCuttingOver Point = "move-cutting-over"
	MoveRemembered  Point = "move-remembered"
	MoveUnbound     Point = "move-unbound"
	MoveRepointed   Point = "move-repointed"
	MoveEvicted     Point = "move-evicted"
	MoveDecided     Point = "move-decided"
	MoveRecorded    Point = "move-recorded"

	StandbyOpened    Point = "standby-opened"
	StandbyWritten   Point = "standby-written"
	StandbyCaptured  Point = "standby-captured"
	StandbyPrepared  Point = "standby-prepared"
	StandbyCommitted Point = "standby-committed"
	StandbyCopying   Point = "standby-copying"
	StandbyApplied   Point = "standby-applied"
	StandbySettled   Point = "standby-settled"

	RollbackKept       Point = "rollback-kept"
	RollbackRecorded   Point = "rollback-recorded"
	RollbackLabelled   Point = "rollback-labelled"
	RollbackAdvanced   Point = "rollback-advanced"
	RollbackWritten    Point = "rollback-written"
	RollbackUnlabelled Point = "rollback-unlabelled"
	ExportCaptured     Point = "export-captured"

	BackupHeld     Point = "backup-held"
	BackupStored   Point = "backup-stored"
	RestoreWritten Point = "restore-written"

	AllocateMarked     Point = "allocate-marked"
	AllocateRecorded   Point = "allocate-recorded"
	DeallocateRecorded Point = "deallocate-recorded"
)

// Reach kills the process with SIGKILL if Variable names p.
func (p Point) Reach() {
	if os.Getenv(Variable) == string(p) {
		_ = unix.Kill(os.Getpid(), unix.SIGKILL) // A process may always signal itself.
		select {}
	}
}
