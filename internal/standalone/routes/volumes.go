package routes

import (
	"berth.io/berth/internal/model"
	"berth.io/berth/internal/node/control"
)

// The routes of a rollback. PlanRollback changes nothing, and Rollback returns once it is done.
const (
	PlanRollback control.Route[model.RollbackOrder, model.RollbackSummary] = "/plan-rollback"
	Rollback     control.Feed[model.RollbackOrder, control.MoveEvent]      = "/rollback"
)

// Import makes a claim from an export, and says what it has made.
const Import control.Upload[control.ImportRequest, string] = "/import"
