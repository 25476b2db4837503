package storage_test

import (
	"errors"
	"testing"

	"berth.io/berth/internal/base/units"
	"berth.io/berth/internal/model/placement"
)

func wantError(t *testing.T, err, want error) {
	t.Helper()
	if !errors.Is(err, want) {
		t.Errorf("got %v, want %v", err, want)
	}
}

func wantMisfit(t *testing.T, err error) {
	t.Helper()
	if _, ok := errors.AsType[*placement.Misfit](err); !ok {
		t.Errorf("got %v, want no space", err)
	}
}

func check(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func must[T any](value T, err error) T {
	if err != nil {
		panic(err)
	}
	return value
}

func rawDemand(name string, mebibytes int64) placement.Demand {
	return placement.Demand{Name: name, Pool: "p", Bytes: mebibytes * units.Mi, ClaimNamespace: "ns", ClaimName: name}
}
