//go:build root

package standalone

import (
	"testing"

	"berth.io/berth/internal/testbed"
)

func TestMain(m *testing.M) { testbed.Main(m) }
