package filesystem

import (
	"strings"
	"testing"
)

func TestMountOptionsPastTheLimitAreRefused(t *testing.T) {
	most := strings.Repeat("a", maxOptionBytes)
	if at, past := CheckOptions([]string{most}), CheckOptions([]string{most, ""}); at != nil || past == nil {
		t.Errorf("at the limit: %v; past it: %v", at, past)
	}
}
