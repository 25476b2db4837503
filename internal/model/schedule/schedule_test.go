package schedule_test

import (
	"slices"
	"strings"
	"testing"
	"time"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"berth.io/berth/api/v1alpha1"
	"berth.io/berth/internal/model/schedule"
)

func TestAScheduleIsInItsOwnZone(t *testing.T) {
	for zone, hour := range map[string]int{"": 2, "Europe/Paris": 1} {
		cron, err := schedule.Parse("0 2 * * *", zone)
		if err != nil {
			t.Fatal(err)
		}
		if got, want := cron.Next(time.Date(2027, 1, 1, 12, 0, 0, 0, time.UTC)), time.Date(2027, 1, 2, hour, 0, 0, 0, time.UTC); !got.Equal(want) {
			t.Errorf("in %q, got %v", zone, got)
		}
	}
}

func TestABadScheduleNamesItsField(t *testing.T) {
	for _, bad := range [][3]string{
		{"", "", "schedule"}, {"* * *", "", "schedule"}, {"61 * * * *", "", "schedule"}, {"0 0 31 2 *", "", "schedule"},
		{"TZ=UTC", "", "schedule"}, {"@daily", "Mars/Olympus", "timeZone"}, {"@daily", "Local", "timeZone"},
	} {
		if _, err := schedule.Parse(bad[0], bad[1]); err == nil || !strings.HasPrefix(err.Error(), bad[2]+": ") {
			t.Errorf("%q: got %v", bad, err)
		}
	}
}

func TestRetentionKeepsTheNewestOfEachPeriod(t *testing.T) {
	// Twice a day, from Friday 1 January to Tuesday 5 January.
	var moments []time.Time
	for i := range 10 {
		moments = append(moments, time.Date(2027, 1, 1, 1+12*i, 0, 0, 0, time.UTC))
	}
	for keep, want := range map[v1alpha1.Retention][]int{
		{}: {0, 1, 2, 3, 4, 5, 6, 7, 8, 9}, {Last: 2}: {8, 9}, {Hourly: 3}: {7, 8, 9}, {Last: 2, Daily: 3}: {5, 7, 8, 9},
		{Weekly: 5}: {5, 9}, {Monthly: 2, Yearly: 2}: {9}, {Last: -1}: {9},
	} {
		var got []int
		for i, kept := range schedule.Kept(keep, time.UTC, moments) {
			if kept {
				got = append(got, i)
			}
		}
		if !slices.Equal(got, want) {
			t.Errorf("%+v keeps %v, want %v", keep, got, want)
		}
	}
}

func TestOnlyLastingBoundClaimsAreSelected(t *testing.T) {
	selector := v1alpha1.ClaimSelector{Namespaces: []string{"shop"}, Selector: &metav1.LabelSelector{MatchLabels: map[string]string{"app": "db"}}}
	for name, change := range map[string]func(*corev1.PersistentVolumeClaim){
		"":          func(*corev1.PersistentVolumeClaim) {},
		"unbound":   func(c *corev1.PersistentVolumeClaim) { c.Spec.VolumeName = "" },
		"elsewhere": func(c *corev1.PersistentVolumeClaim) { c.Namespace = "other" },
		"no label":  func(c *corev1.PersistentVolumeClaim) { c.Labels = nil },
		"ephemeral": func(c *corev1.PersistentVolumeClaim) {
			c.OwnerReferences = []metav1.OwnerReference{{Kind: "Pod", Controller: new(true)}}
		},
	} {
		claim := &corev1.PersistentVolumeClaim{ObjectMeta: metav1.ObjectMeta{Namespace: "shop", Labels: map[string]string{"app": "db"}}}
		claim.Spec.VolumeName = "pvc-1"
		if change(claim); schedule.Selects(selector, claim) != (name == "") {
			t.Errorf("%q is not matched as it should be", name)
		}
	}
}
