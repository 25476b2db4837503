package joined_test

import (
	"flag"
	"fmt"
	"maps"
	"math/rand/v2"
	"regexp"
	"slices"
	"strings"
	"time"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"

	"berth.io/berth/internal/model/podspec"
)

var (
	raceJobs  = flag.Int("jobs", 18, "how many Jobs race")
	raceDisks = flag.Int("disks", 4, "for how many disks")
	raceSeed  = flag.Uint64("seed", 1, "the seed of their doors, and of the kills")
)

// tenant finds its disk blank, marks both ends, and finds its marks again. It
// ends with the disk's number and the span, in the machine's uptime, for which it had it.
const tenant = `disk=${BERTH_DISKS:-${BERTH_DISKS_DISK:-/dev/claimed}}; read from _ < /proc/uptime
end() { read to _ < /proc/uptime; echo "$(stat -Lc %t:%T $disk) $from $to $2" > /dev/termination-log; exit $1; }
last=$(( $(blockdev --getsize64 $disk) / 512 - 1 ))
sectors() { for n in 0 $last; do dd if=$disk skip=$n count=1 status=none; done | tr -d "\0"; }
[ -z "$(sectors)" ] || end 1 "inherited $(sectors)"
for n in 0 $last; do printf %s $HOSTNAME | dd of=$disk seek=$n conv=fsync status=none; done
sleep 0.5
[ "$(sectors)" = $HOSTNAME$HOSTNAME ] || end 1 "overwritten $(sectors)"
end 0 alone`

// doors has what a pod and its container say, to ask for a disk at each.
var doors = []struct{ pod, container string }{
	{`volumes: [{name: v, ephemeral: {volumeClaimTemplate: {spec: {storageClassName: SCENE, volumeMode: Block, accessModes: [ReadWriteOnce], resources: {requests: {storage: 1Mi}}}}}}]`,
		`volumeDevices: [{name: v, devicePath: /dev/claimed}]`},
	{`volumes: []`, `resources: {limits: {disk.berth.io/SCENE: 1}}`},
	{`resourceClaims: [{name: disk, resourceClaimTemplateName: disk}]`, `resources: {claims: [{name: disk}]}`},
}

// refusal matches what the ledger's refusals say at each door.
var refusal = regexp.MustCompile(`ResourceExhausted|not available|is in use`)

type tenancy struct {
	pod, disk string
	from, to  float64
}

func jobsRaceForDisks(s *scene) {
	random := rand.New(rand.NewPCG(*raceSeed, 0))
	s.wholePool(s.name, *raceDisks)
	var jobs []string
	for i, door := range random.Perm(*raceJobs) {
		jobs = append(jobs, fmt.Sprintf(`{apiVersion: batch/v1, kind: Job, metadata: {name: job-%d}, spec: {template: {spec: {schedulerName: berth-scheduler,
  restartPolicy: Never, automountServiceAccountToken: false, %s, containers: [{name: c, IMAGE, %s, command: [sh, -ec, %q]}]}}}}`,
			i, doors[door%3].pod, doors[door%3].container, strings.ReplaceAll(tenant, "$", "$$")))
	}
	s.apply(strings.Join(jobs, "\n---\n"))

	victims := []func(){
		func() { s.a.Kill(); s.a.Start() },
		func() { s.b.Kill(); s.b.Start() },
		s.killController,
	}
	// A SIGTERM that came before berth could catch it would end it at once.
	defer s.awaitLog(s.a, "the node has joined")
	defer s.awaitLog(s.b, "the node has joined")
	tenancies, kills := map[types.UID]tenancy{}, 0
	// Kills follow progress, not time, so that a slow machine still gets on.
	for done, nextKill := 0, 1; done < *raceJobs; {
		s.eventually(func() error {
			before := done
			if done += s.collect(tenancies); done == before {
				return fmt.Errorf("%d of %d Jobs are complete", done, *raceJobs)
			}
			return nil
		})
		if done >= nextKill && done < *raceJobs {
			time.Sleep(time.Duration(random.IntN(500)) * time.Millisecond)
			victims[kills%len(victims)]()
			kills, nextKill = kills+1, done+1+random.IntN(max(4, *raceJobs/10))
		}
	}
	s.Logf("%d Jobs ran in %d pods, through %d kills", *raceJobs, len(tenancies), kills)

	all := slices.Collect(maps.Values(tenancies))
	for i, a := range all {
		for _, b := range all[:i] {
			if a.disk == b.disk && a.from < b.to && b.from < a.to {
				s.Errorf("one disk had two holders: %+v and %+v", a, b)
			}
		}
	}
	for _, event := range must(s.API.Events.In(s.name).List(s.Context())) {
		if event.Reason != "FailedScheduling" && refusal.MatchString(event.Message) {
			s.Errorf("%s was refused: %s: %s", event.InvolvedObject.Name, event.Reason, event.Message)
		}
	}
}

// collect notes the pods that have ended, and deletes and counts the Jobs that are complete.
// Only that frees an ephemeral claim.
func (s *scene) collect(tenancies map[types.UID]tenancy) (complete int) {
	jobs := s.Admin.BatchV1().Jobs(s.name)
	listed := must(jobs.List(s.Context(), metav1.ListOptions{}))
	for _, pod := range must(s.API.Pods.In(s.name).List(s.Context())) {
		if _, noted := tenancies[pod.UID]; noted || !podspec.Ended(pod) {
			continue
		}
		t := tenancy{pod: pod.Name, disk: pod.Name}
		// A start that a kill cut short never touched its disk, and its Job tries again.
		if all := pod.Status.ContainerStatuses; len(all) > 0 && all[0].State.Terminated != nil && all[0].State.Terminated.Reason != "StartError" {
			if _, err := fmt.Sscanf(all[0].State.Terminated.Message, "%s %f %f alone", &t.disk, &t.from, &t.to); err != nil {
				s.Errorf("%s ended as %+v", pod.Name, all[0].State.Terminated)
			}
		}
		if tenancies[pod.UID] = t; pod.Status.Phase == corev1.PodFailed {
			s.check(s.API.Pods.Delete(s.Context(), pod))
		}
	}
	for _, job := range listed.Items {
		if job.Status.CompletionTime != nil {
			s.check(jobs.Delete(s.Context(), job.Name, metav1.DeleteOptions{PropagationPolicy: new(metav1.DeletePropagationBackground)}))
			complete++
		}
	}
	return complete
}
