// Package schedule decides when recurring work is due, which claims it is for, and which of its results to keep. It does no I/O.
package schedule

import (
	"cmp"
	"errors"
	"fmt"
	"slices"
	"strings"
	"time"
	_ "time/tzdata" // berth's image has no zone files.

	"github.com/robfig/cron/v3"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/labels"

	"berth.io/berth/api/v1alpha1"
)

// Cron is a schedule in a time zone.
type Cron struct {
	times cron.Schedule
	Zone  *time.Location
}

// Parse reads a schedule as a CronJob has it. The default zone is UTC. An error begins with its field, schedule or timeZone.
func Parse(schedule, timeZone string) (Cron, error) {
	zone, err := time.LoadLocation(cmp.Or(timeZone, "UTC"))
	if err != nil || timeZone == "Local" {
		return Cron{}, fmt.Errorf("timeZone: %q is not the name of a time zone, such as Europe/Paris", timeZone)
	}
	if strings.Contains(schedule, "TZ") {
		return Cron{}, errors.New("schedule: set the time zone in timeZone")
	}
	times, err := cron.ParseStandard(schedule)
	if err != nil {
		return Cron{}, fmt.Errorf("schedule: %q is not five cron fields, or such as @daily: %w", schedule, err)
	}
	c := Cron{times, zone}
	if leapYear := time.Date(2000, 1, 1, 0, 0, 0, 0, zone); c.Next(leapYear).IsZero() {
		return Cron{}, fmt.Errorf("schedule: %q names a day that never comes", schedule)
	}
	return c, nil
}

// Next returns the first time on the schedule after another.
func (c Cron) Next(after time.Time) time.Time { return c.times.Next(after.In(c.Zone)) }

// Selects says whether a claim matches. One that is unbound, being deleted or a pod's own never does. A malformed selector matches none.
func Selects(s v1alpha1.ClaimSelector, claim *corev1.PersistentVolumeClaim) bool {
	owner := metav1.GetControllerOfNoCopy(claim)
	if claim.Spec.VolumeName == "" || claim.DeletionTimestamp != nil || owner != nil && owner.Kind == "Pod" {
		return false
	}
	selector, err := metav1.LabelSelectorAsSelector(cmp.Or(s.Selector, &metav1.LabelSelector{}))
	return err == nil && selector.Matches(labels.Set(claim.Labels)) && (len(s.Namespaces) == 0 || slices.Contains(s.Namespaces, claim.Namespace))
}

// Kept says of each of one volume's moments, which are in any order, whether the retention keeps it.
func Kept(keep v1alpha1.Retention, zone *time.Location, moments []time.Time) []bool {
	kept, newestFirst := make([]bool, len(moments)), make([]int, len(moments))
	for i := range moments {
		kept[i], newestFirst[i] = keep == v1alpha1.Retention{}, i
	}
	slices.SortStableFunc(newestFirst, func(a, b int) int { return moments[b].Compare(moments[a]) })
	for _, i := range newestFirst[:min(len(moments), max(1, int(keep.Last)))] {
		kept[i] = true
	}
	layout := func(layout string) func(time.Time) string {
		return func(t time.Time) string { return t.Format(layout) }
	}
	for _, rule := range []struct {
		count  int32
		period func(time.Time) string
	}{
		{keep.Hourly, layout("2006-01-02 15 -0700")},
		{keep.Daily, layout(time.DateOnly)},
		{keep.Weekly, func(t time.Time) string { return fmt.Sprint(t.ISOWeek()) }},
		{keep.Monthly, layout("2006-01")},
		{keep.Yearly, layout("2006")},
	} {
		last := ""
		for _, i := range newestFirst {
			if period := rule.period(moments[i].In(zone)); period != last && rule.count > 0 {
				kept[i], last = true, period
				rule.count--
			}
		}
	}
	return kept
}
