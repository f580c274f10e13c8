package front

import (
	"cmp"
	"context"
	"slices"

	"github.com/meshd-project/meshd/mesh/api"
	"github.com/meshd-project/meshd/mesh/api/fault"
	"github.com/meshd-project/meshd/node/audit"
)

func (m *mesh) Audit(ctx context.Context, q *api.AuditRequest) (*api.AuditList, error) {
	if q.GetLimit() == 0 || q.GetLimit() > audit.MaxRecords {
		return nil, fault.New(fault.Invalid, "an answer has from 1 to %d records", audit.MaxRecords).Fix("change --limit")
	}
	m.dir.Sync(ctx)
	hosts := m.dir.Roster().Hosts()
	answers := make([]*api.AuditList, len(hosts))
	askEach(m.dir.Stamp(ctx), 5*askTime, hosts, func(ctx context.Context, i int, host *api.Node) {
		if m.dir.Links.Online(host.GetId()) {
			answers[i], _ = api.NewAuditingClient(m.dir.Links.To(host.GetId())).Records(ctx, q)
		}
	})
	type change struct {
		index                uint64
		action, env, subject string
	}
	merged, seen := &api.AuditList{}, map[change]bool{}
	for i, answer := range answers {
		if answer == nil {
			merged.Missing = append(merged.Missing, hosts[i].GetName())
		}
		for _, r := range slices.Backward(answer.GetItems()) {
			key := change{r.GetIndex(), r.GetAction(), r.GetEnvId(), r.GetSubject()}
			if r.GetIndex() == 0 {
				r.Host = hosts[i].GetName()
			} else if seen[key] {
				continue
			}
			merged.Items, seen[key] = append(merged.Items, r), true
		}
	}
	slices.SortStableFunc(merged.Items, func(a, b *api.AuditRecord) int {
		return cmp.Or(a.GetTime().AsTime().Compare(b.GetTime().AsTime()), cmp.Compare(a.GetIndex(), b.GetIndex()))
	})
	merged.Items = merged.Items[max(0, len(merged.Items)-int(q.GetLimit())):]
	return merged, nil
}
